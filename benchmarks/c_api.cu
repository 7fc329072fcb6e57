// Times uniform floats on (LOW, HIGH) from C: the exported library, against cuRAND followed by an
// affine transform.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include <curand.h>

#include "isorand.h"

constexpr size_t N = size_t(1) << 28;
constexpr float LOW = -1.5f, HIGH = 3.1f;

__global__ void apply_affine(float4 *values, float scale, float shift) {
    float4 &v = values[size_t(blockIdx.x) * blockDim.x + threadIdx.x];
    v = {v.x * scale + shift, v.y * scale + shift, v.z * scale + shift, v.w * scale + shift};
}

static void check_status(int status) {
    if (status) std::fprintf(stderr, "call failed with status %d\n", status), std::exit(1);
}

// Returns G samples/s, as the median of five batches.
template <typename Fill> static double measure_rate(Fill fill) {
    cudaEvent_t start, stop;
    float milliseconds[5];
    cudaEventCreate(&start), cudaEventCreate(&stop);
    fill();
    for (float &time : milliseconds) {
        cudaEventRecord(start);
        for (int i = 0; i < 10; i++) fill();
        cudaEventRecord(stop);
        check_status(cudaEventSynchronize(stop));
        cudaEventElapsedTime(&time, start, stop);
    }
    std::sort(milliseconds, milliseconds + 5);
    return 10 * N / (milliseconds[2] * 1e6);
}

int main() {
    float *out;
    check_status(cudaMalloc(&out, N * sizeof(float)));
    double curand_rate = 0;
    for (auto kind : {CURAND_RNG_PSEUDO_XORWOW, CURAND_RNG_PSEUDO_PHILOX4_32_10}) {
        for (auto ordering : {CURAND_ORDERING_PSEUDO_DEFAULT, CURAND_ORDERING_PSEUDO_DYNAMIC}) {
            curandGenerator_t generator;
            check_status(curandCreateGenerator(&generator, kind));
            check_status(curandSetGeneratorOrdering(generator, ordering));
            curand_rate = std::max(curand_rate, measure_rate([&] {
                check_status(curandGenerateUniform(generator, out, N));
                apply_affine<<<N / 4 / 256, 256>>>(
                    reinterpret_cast<float4 *>(out), HIGH - LOW, LOW);
                check_status(cudaGetLastError());
            }));
            curandDestroyGenerator(generator);
        }
    }
    double isorand_rate = measure_rate([&] {
        check_status(isorand_cuda_uniform_f32_run(N, LOW, HIGH, 42, 0, out, nullptr, 0, nullptr));
    });
    std::printf("| cuRAND and an affine pass | isorand | ratio |\n| --: | --: | --: |\n");
    std::printf("| %.0f | %.0f | %.2f |\n", curand_rate, isorand_rate, isorand_rate / curand_rate);
}
