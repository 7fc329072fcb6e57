// Times the exported library's CPU entry points beside <random>. c_calls.py writes cases.inc.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "isorand.h"

constexpr int64_t MAX_COUNT = 1 << 16;
static std::mt19937_64 engine;
static int64_t out[MAX_COUNT];
static std::vector<double> pvals(1000, 1e-3), workspace(1 << 20);
static uint64_t offset;

// Prints the nanoseconds per call: the best of 200 batches of about 100 us.
template <typename Call> static void print_call_time(Call call) {
    double best_time = 1e30;
    for (int batch = 0, call_count = 1; batch < 200; batch++) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < call_count; i++) {
            call();
            asm volatile("" : : "r"(out) : "memory");
        }
        std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
        best_time = std::min(best_time, elapsed.count() / call_count);
        call_count = 1 + 1e5 / best_time;
    }
    std::printf("%f\n", best_time);
}

static void check_status(int status) {
    if (status) std::fprintf(stderr, "%s\n", isorand_status_text(status)), std::exit(1);
}

#define TIME_ISORAND(name, count, ...)                                                          \
    print_call_time([] {                                                                        \
        check_status(isorand_cpu_##name##_run(count, ##__VA_ARGS__, 42, offset += count, out,   \
                                              workspace.data(), 8 * workspace.size(), nullptr)); \
    })

template <typename Distribution> static void time_distribution(Distribution distribution) {
    print_call_time([&] { *reinterpret_cast<volatile double *>(out) = distribution(engine); });
}

[[maybe_unused]] static void time_shuffle(int64_t count) {
    print_call_time([&] {
        std::iota(out, out + count, 0);
        std::shuffle(out, out + count, engine);
    });
}

// Like the entry point, it starts from the weights.
[[maybe_unused]] static void time_discrete_distribution(int64_t count, int64_t category_count) {
    print_call_time([&] {
        std::discrete_distribution<int> distribution(pvals.begin(), pvals.begin() + category_count);
        std::generate_n(out, count, [&] { return distribution(engine); });
    });
}

int main() {
#include "cases.inc"
}
