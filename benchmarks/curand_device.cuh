// What fills.cu and whole_jobs.cu share: a Philox state of cuRAND's device API for each thread.
#pragma once
#include <curand_kernel.h>

using State = curandStatePhilox4_32_10_t;
constexpr int BLOCK_SIZE = 256;

__device__ inline long long get_thread_index() { return blockIdx.x * BLOCK_SIZE + threadIdx.x; }
__device__ inline long long get_thread_count() { return gridDim.x * BLOCK_SIZE; }

__device__ inline State create_state(unsigned long long seed) {
    State state;
    curand_init(seed, get_thread_index(), 0, &state);
    return state;
}

// Marsaglia and Tsang's method, for a shape of at least 1. cuRAND has no gamma sampler.
template <typename Real = float>
__device__ inline Real sample_gamma(State *state, double shape) {
    Real d = Real(shape) - Real(1) / 3, c = rsqrt(9 * d);
    while (true) {
        Real z = sizeof(Real) == 4 ? curand_normal(state) : Real(curand_normal_double(state));
        Real u = sizeof(Real) == 4 ? curand_uniform(state) : Real(curand_uniform_double(state));
        Real v = 1 + c * z;
        if (v <= 0) continue;
        v = v * v * v;
        Real z2 = z * z;
        if (u < 1 - Real(0.0331) * z2 * z2 || log(u) < Real(0.5) * z2 + d * (1 - v + log(v)))
            return d * v;
    }
}
