// The jobs of whole_jobs.py in CUDA C, with cuRAND's device API. Each kernel accumulates the sum
// and the sum of squares of its payoffs. whole_jobs.py defines the parameters as macros.
#include "curand_device.cuh"

template <typename Real>
struct Sums {
    Real total = 0, square_total = 0;

    __device__ void add_sample(Real x) {
        total += x;
        square_total += x * x;
    }

    __device__ void add_to_output(double *out) {
        __shared__ double warp_sums[2][BLOCK_SIZE / 32];
        Real sums[2] = {total, square_total};
        for (int i = 0; i < 2; i++) {
            for (int distance = 16; distance; distance /= 2)
                sums[i] += __shfl_down_sync(~0u, sums[i], distance);
            if (threadIdx.x % 32 == 0) warp_sums[i][threadIdx.x / 32] = sums[i];
        }
        __syncthreads();
        if (threadIdx.x < 2) {
            double sum = 0;
            for (double warp_sum : warp_sums[threadIdx.x]) sum += warp_sum;
            atomicAdd(out + threadIdx.x, sum);
        }
    }
};

extern "C" __global__ void european_float32(double *out, long long path_count, unsigned long long seed) {
    State state = create_state(seed);
    Sums<float> sums;
    for (int i = get_thread_index(); i < path_count / 4; i += get_thread_count()) {
        float4 normals = curand_normal4(&state);
        for (float z : {normals.x, normals.y, normals.z, normals.w})
            sums.add_sample(fmaxf(expf(float(LOG_FORWARD) + float(VOLATILITY) * z) - float(STRIKE), 0));
    }
    sums.add_to_output(out);
}

extern "C" __global__ void european_float64(double *out, long long path_count, unsigned long long seed) {
    State state = create_state(seed);
    Sums<double> sums;
    for (int i = get_thread_index(); i < path_count / 2; i += get_thread_count()) {
        double2 normals = curand_normal2_double(&state);
        for (double z : {normals.x, normals.y})
            sums.add_sample(fmax(exp(LOG_FORWARD + VOLATILITY * z) - STRIKE, 0.0));
    }
    sums.add_to_output(out);
}

extern "C" __global__ void asian(double *out, long long path_count, unsigned long long seed) {
    static_assert(STEP_COUNT % 4 == 0);
    State state = create_state(seed);
    Sums<float> sums;
    for (int i = get_thread_index(); i < path_count; i += get_thread_count()) {
        float log_price = LOG_SPOT, total = 0;
#pragma unroll 1
        for (int step = 0; step < STEP_COUNT; step += 4) {
            float4 normals = curand_normal4(&state);
            for (float z : {normals.x, normals.y, normals.z, normals.w}) {
                log_price += float(STEP_DRIFT) + float(STEP_VOLATILITY) * z;
                total += expf(log_price);
            }
        }
        sums.add_sample(fmaxf(total / STEP_COUNT - float(STRIKE), 0));
    }
    sums.add_to_output(out);
}

extern "C" __global__ void heston(double *out, long long path_count, unsigned long long seed) {
    static_assert(STEP_COUNT % 2 == 0);
    State state = create_state(seed);
    Sums<float> sums;
    for (int i = get_thread_index(); i < path_count; i += get_thread_count()) {
        float log_price = LOG_SPOT, variance = MEAN_VARIANCE;
#pragma unroll 1
        for (int step = 0; step < STEP_COUNT; step += 2) {
            float4 normals = curand_normal4(&state);
            for (float2 z : {make_float2(normals.x, normals.y), make_float2(normals.z, normals.w)}) {
                float positive = fmaxf(variance, 0), deviation = sqrtf(positive * float(TIME_STEP));
                log_price += (float(RATE) - 0.5f * positive) * float(TIME_STEP) + deviation * z.x;
                variance += float(REVERSION_STEP) * (float(MEAN_VARIANCE) - positive)
                            + deviation * (float(SHARED_SHOCK) * z.x + float(OWN_SHOCK) * z.y);
            }
        }
        sums.add_sample(fmaxf(expf(log_price) - float(STRIKE), 0));
    }
    sums.add_to_output(out);
}

extern "C" __global__ void cir(double *out, long long path_count, unsigned long long seed) {
    State state = create_state(seed);
    Sums<float> sums;
    for (int i = get_thread_index(); i < path_count; i += get_thread_count()) {
        float rate = CIR_INITIAL_RATE, total = 0;
        for (int step = 0; step < CIR_STEP_COUNT; step++) {
            float z = curand_normal(&state) + sqrtf(rate * float(CIR_NONCENTRALITY));
            rate = float(CIR_SCALE) * (2 * sample_gamma(&state, CIR_GAMMA_SHAPE) + z * z);
            total += rate;
        }
        sums.add_sample(expf(total * float(-CIR_TIME_STEP)));
    }
    sums.add_to_output(out);
}

extern "C" __global__ void compound_loss(double *out, long long path_count, unsigned long long seed) {
    State state = create_state(seed);
    Sums<float> sums;
    for (int i = get_thread_index(); i < path_count; i += get_thread_count()) {
        float total = 0;
        for (int claims = curand_poisson(&state, CLAIM_RATE); claims > 0; claims--)
            total += fminf(sample_gamma(&state, CLAIM_SHAPE) * float(CLAIM_SCALE), CLAIM_LIMIT);
        sums.add_sample(total);
    }
    sums.add_to_output(out);
}
