// Monte Carlo kernels that differ only in their sampler: isorand_device.cuh, or cuRAND's device
// API. Each thread adds up the terms of its groups of four samples.
#include "curand_device.cuh"
#include "isorand_device.cuh"

template <typename T>
using Group = isorand::Samples<T, 4>;

struct Arguments {
    double *out;
    unsigned long long seed;
    unsigned group_count;
    double parameter;
};

template <typename T, typename Vector>
__device__ inline Group<T> convert_vector(Vector x) { return {{T(x.x), T(x.y), T(x.z), T(x.w)}}; }

template <typename Total, typename Sample, typename Term>
__device__ inline void add_terms(Arguments arguments, Sample sample_group, Term compute_term) {
    Total total = 0;
    for (unsigned i = get_thread_index(); i < arguments.group_count; i += get_thread_count())
        for (auto x : sample_group(4ull * i)) total += compute_term(x);
    for (int distance = 16; distance; distance /= 2) total += __shfl_down_sync(~0u, total, distance);
    if (threadIdx.x % 32 == 0) atomicAdd(arguments.out, double(total));
}

// The expressions may use `seed`, `position`, `state`, `parameter` and, in `term`, the sample `x`.
#define DEFINE_KERNEL(name, Total, term, ...)                                                      \
    extern "C" __global__ void name(double *out, unsigned long long seed, unsigned group_count,    \
                                    double parameter) {                                            \
        State state = create_state(seed);                                                          \
        add_terms<Total>(                                                                          \
            {out, seed, group_count, parameter},                                                   \
            [&](unsigned long long position) { return __VA_ARGS__; }, [](auto x) { return term; }); \
    }
#define DEFINE_CASE(name, Total, term, isorand_group, curand_group) \
    DEFINE_KERNEL(isorand_##name, Total, term, isorand_group)       \
    DEFINE_KERNEL(baseline_##name, Total, term, curand_group)

template <typename Sample>
__device__ inline auto repeat_sample(Sample sample) {
    return Group<decltype(sample(0))>{{sample(0), sample(1), sample(2), sample(3)}};
}

__device__ inline Group<double> sample_double_normals(State *state) {
    double2 a = curand_normal2_double(state), b = curand_normal2_double(state);
    return {{a.x, a.y, b.x, b.y}};
}

// Rates from `parameter` / 2 to 3 `parameter` / 2, which differ between adjacent threads.
__device__ inline double compute_rate(double parameter, unsigned long long position) {
    return parameter * (0.5f + (unsigned(position) * 2654435761u >> 8) * 0x1p-24f);
}

DEFINE_CASE(uniform, float, x * x,
            isorand::random4<float>(seed, position),
            convert_vector<float>(curand_uniform4(&state)))
DEFINE_CASE(normal, float, x * x,
            isorand::standard_normal4<float>(seed, position),
            convert_vector<float>(curand_normal4(&state)))
DEFINE_CASE(call, float, fmaxf(expf(0.2f * x) - 1, 0),
            isorand::standard_normal4<float>(seed, position),
            convert_vector<float>(curand_normal4(&state)))
DEFINE_CASE(call_float64, double, fmax(exp(0.2 * x) - 1, 0.0),
            isorand::standard_normal4<double>(seed, position),
            sample_double_normals(&state))
DEFINE_CASE(gamma, float, x,
            isorand::standard_gamma4<float>(seed, position, parameter),
            repeat_sample([&](int) { return sample_gamma(&state, parameter); }))
DEFINE_CASE(poisson, float, x,
            isorand::poisson4<unsigned>(seed, position, parameter),
            repeat_sample([&](int) { return curand_poisson(&state, parameter); }))
DEFINE_KERNEL(baseline_poisson_vector, float, x,
              convert_vector<unsigned>(curand_poisson4(&state, parameter)))
DEFINE_CASE(poisson_varying, float, x,
            repeat_sample([&](int i) {
                return isorand::poisson<unsigned>(seed, position + i, compute_rate(parameter, position + i));
            }),
            repeat_sample([&](int i) { return curand_poisson(&state, compute_rate(parameter, position + i)); }))
DEFINE_CASE(poisson_lanes, float, x,
            isorand::poisson4<unsigned>(seed, position, repeat_sample([&](int i) {
                return compute_rate(parameter, position + i);
            })),
            repeat_sample([&](int i) { return curand_poisson(&state, compute_rate(parameter, position + i)); }))
