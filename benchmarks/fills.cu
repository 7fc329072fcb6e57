// The fills of run.py that cuRAND's device API offers, or gives in a line of code. A kernel is
// named <method>_<dtype>, and `size` must be a multiple of 4.
#include "curand_device.cuh"

// `vector` is an expression of `state` and of the parameters `a` and `b`. Each is one store.
#define DEFINE_FILL(name, Element, vector)                                                   \
    extern "C" __global__ void name(Element *out, long long size, double a, double b,        \
                                    unsigned long long seed) {                               \
        State state = create_state(seed);                                                    \
        using Vector = decltype(vector);                                                     \
        int vector_count = size / (sizeof(Vector) / sizeof(Element));                        \
        for (int i = get_thread_index(); i < vector_count; i += get_thread_count())          \
            reinterpret_cast<Vector *>(out)[i] = vector;                                     \
    }

__device__ inline float4 scale_vector(float4 u, float low, float width) {
    return {low + width * u.x, low + width * u.y, low + width * u.z, low + width * u.w};
}

__device__ inline float4 negate_logs(float4 u) { return {-log(u.x), -log(u.y), -log(u.z), -log(u.w)}; }
__device__ inline double2 negate_logs(double2 u) { return {-log(u.x), -log(u.y)}; }

__device__ inline uchar4 compare_below(float4 u, float p) {
    return {u.x < p, u.y < p, u.z < p, u.w < p};
}

// There is no rejection, so a value's probability can be off by 2^-32.
__device__ inline uint4 scale_words(uint4 x, unsigned low, unsigned span) {
    return {low + __umulhi(x.x, span), low + __umulhi(x.y, span), low + __umulhi(x.z, span),
            low + __umulhi(x.w, span)};
}

__device__ inline double sample_any_gamma(State *state, double shape) {
    if (shape >= 1) return sample_gamma<double>(state, shape);
    return sample_gamma<double>(state, shape + 1) * exp(log(curand_uniform_double(state)) / shape);
}

__device__ inline double sample_beta(State *state, double a, double b) {
    double x = sample_any_gamma(state, a);
    return x / (x + sample_any_gamma(state, b));
}

DEFINE_FILL(bits_uint32, unsigned, curand4(&state))
DEFINE_FILL(random_float32, float, curand_uniform4(&state))
DEFINE_FILL(random_float64, double, curand_uniform2_double(&state))
DEFINE_FILL(uniform_float32, float, scale_vector(curand_uniform4(&state), a, b - a))
DEFINE_FILL(standard_normal_float32, float, curand_normal4(&state))
DEFINE_FILL(standard_normal_float64, double, curand_normal2_double(&state))
DEFINE_FILL(lognormal_float32, float, curand_log_normal4(&state, a, b))
DEFINE_FILL(lognormal_float64, double, curand_log_normal2_double(&state, a, b))
DEFINE_FILL(standard_exponential_float32, float, negate_logs(curand_uniform4(&state)))
DEFINE_FILL(standard_exponential_float64, double, negate_logs(curand_uniform2_double(&state)))
DEFINE_FILL(bernoulli_bool, bool, compare_below(curand_uniform4(&state), a))
DEFINE_FILL(integers_int32, int, scale_words(curand4(&state), a, b - a))
DEFINE_FILL(poisson_int32, int, curand_poisson4(&state, a))
DEFINE_FILL(standard_gamma_float32, float, sample_gamma(&state, a))
DEFINE_FILL(standard_gamma_float64, double, sample_any_gamma(&state, a))
DEFINE_FILL(chisquare_float64, double, 2 * sample_any_gamma(&state, a / 2))
DEFINE_FILL(beta_float64, double, sample_beta(&state, a, b))
