// isorand @VERSION@: samplers for device code, with the engine @ALGORITHM@. Written by `isorand export`.
//
//   T             isorand::gamma<T>(stream, position, shape, scale)    the sample at `position`
//   Samples<T, 4> isorand::gamma4<T>(stream, position, shape, scale)   that one and the next three
//   Stream        isorand::fold_in(stream, number), isorand::spawn(stream, index)
//
// isorand::gamma_distribution<T>(shape, scale) validates and prepares its parameters once. It has
// the methods sample(stream, position) and sample4(stream, position).
//
// A parameter of a four-wide function may also be a Samples<P, 4>, with a value for each sample.
//
// `stream` is a seed or a Stream. The values equal those of the Python method of the same name at
// that offset, under any compiler option. An invalid parameter gives NaN, -1 or false. The
// four-wide form is fast only if `position` is a multiple of 4.
//
// This file needs C++11 and no other header. Every function is listed at its end.

#ifndef ISORAND_DEVICE_CUH_@ENGINE@
#define ISORAND_DEVICE_CUH_@ENGINE@

struct __half;
struct __nv_bfloat16;

#define ISORAND_INLINE __device__ __forceinline__

namespace isorand {
inline namespace @ENGINE@ {
inline namespace @VERSION_NAMESPACE@ {

// The key and counter word 3 of a stream. The three words are `rng.state["stream"]` in Python.
struct Stream {
    unsigned long long key;
    unsigned c3;

    Stream() = default;
    __host__ __device__ constexpr Stream(unsigned long long seed) : key(seed), c3(0) {}
    __host__ __device__ constexpr Stream(unsigned word0, unsigned word1, unsigned word2)
        : key(word0 | static_cast<unsigned long long>(word1) << 32), c3(word2) {}
};

// The samples at consecutive positions.
template <typename T, int width>
struct Samples {
    T values[width];

    ISORAND_INLINE const T &operator[](int index) const { return values[index]; }
    ISORAND_INLINE const T *begin() const { return values; }
    ISORAND_INLINE const T *end() const { return values + width; }
};

namespace detail {

using u32 = unsigned;
using u64 = unsigned long long;

// Return `x` as an expression that only ptxas can fold. nvcc does not move an assembly statement
// out of a loop if one of its operands is a constant.
ISORAND_INLINE u32 hide_constant(u32 x) {
    u32 zero;
    asm("mov.b32 %0, 0;" : "=r"(zero));
    return x | zero;
}
ISORAND_INLINE u64 hide_constant(u64 x) {
    u64 zero;  // nvcc would keep the extension of a 32-bit zero in a loop with a 64-bit index
    asm("mov.b64 %0, 0;" : "=l"(zero));
    return x | zero;
}
ISORAND_INLINE float hide_constant(float x) { return __uint_as_float(hide_constant(__float_as_uint(x))); }
ISORAND_INLINE double hide_constant(double x) {
    return __longlong_as_double(hide_constant(static_cast<u64>(__double_as_longlong(x))));
}

// Conversions between float and double are in assembly, because -ftz would flush subnormals.
struct Float32 {
    float value;

    ISORAND_INLINE Float32(float x) : value(x) {}
    template <typename T>
    ISORAND_INLINE Float32(T x) {
        asm("cvt.rn.f32.f64 %0, %1;" : "=f"(value) : "d"(hide_constant(static_cast<double>(x))));
    }
};

struct Float64 {
    double value;

    ISORAND_INLINE Float64(float x) { asm("cvt.f64.f32 %0, %1;" : "=d"(value) : "f"(hide_constant(x))); }
    template <typename T>
    ISORAND_INLINE Float64(T x) : value(static_cast<double>(x)) {}
};

// The low 64 bits and the sign of an integer of any type.
struct Integer {
    u64 low;
    u32 high;

    template <typename T>
    ISORAND_INLINE Integer(T x) : low(static_cast<u64>(x)), high(x < T(1) && x != T(0) ? ~0u : 0u) {
        static_assert(T(0.5) == T(0) && sizeof(T) <= 8, "isorand: this parameter must be an integer");
    }
};

// NumPy's kind code and the size in bits of the sample type T, and its conversion from an operand.
template <typename T, char kind_code, typename Parameter>
struct ArithmeticDType {
    static constexpr char kind = kind_code;
    static constexpr int bit_count = 8 * sizeof(T);
    using Real = Parameter;

    template <typename Operand>
    static ISORAND_INLINE T convert_operand(Operand operand) { return static_cast<T>(operand); }
};

template <typename T, char kind_code>
struct Float16DType {
    static constexpr char kind = kind_code;
    static constexpr int bit_count = 16;
    using Real = Float32;

    static ISORAND_INLINE T convert_operand(u32 operand) {
        unsigned short bits = static_cast<unsigned short>(operand);
        T sample;
        memcpy(static_cast<void *>(&sample), &bits, sizeof bits);
        return sample;
    }
};

template <typename T> struct DType : ArithmeticDType<T, (T(-1) < T(1) ? 'i' : 'u'), Float64> {};
template <> struct DType<bool> : ArithmeticDType<bool, 'b', Float64> {};
template <> struct DType<float> : ArithmeticDType<float, 'f', Float32> {};
template <> struct DType<double> : ArithmeticDType<double, 'f', Float64> {};
template <> struct DType<__half> : Float16DType<__half, 'f'> {};
template <> struct DType<__nv_bfloat16> : Float16DType<__nv_bfloat16, 'B'> {};

// A parameter that is rounded to the type in which samples of type T are computed.
template <typename T>
using Real = typename DType<T>::Real;

// A sample of `compute_fast`, and whether `compute_exact` must replace it.
template <typename Operand>
struct Attempt {
    Operand sample;
    bool is_deferred;
};

// A specialization holds the parameters and their set-up. It has the type `Operand`,
// `compute_exact`, and `compute_fast` for each width, which returns whether it deferred any sample.
// For a width of 1, that reads the result of `compute_blocks`, which `group_size` positions share.
template <typename Tag, char kind, int bit_count>
struct Sampler {
#ifdef __CUDA_ARCH__  // the host's pass skips the specializations, which are most of this file
    static_assert(bit_count < 0, "isorand: this distribution was not exported for this sample type");
#endif
    template <typename... Operands>
    ISORAND_INLINE Sampler(Operands...) {}
};

// It has internal linkage, so that under -rdc it inherits the register limit of its kernel.
template <typename Selected, typename... Operands>
static __device__ __noinline__ typename Selected::Operand call_exact_path(Operands... operands) {
    return Selected::run_exact_path(operands...);
}

template <typename Derived, typename Sample, int width, typename... Parameters>
ISORAND_INLINE Samples<Sample, width> sample_lanes(Stream stream, u64 position, Parameters... parameters);

template <typename Tag, typename T>
class Distribution {
  public:
    ISORAND_INLINE T sample(Stream stream, u64 position) const { return draw_samples<1>(stream, position)[0]; }
    ISORAND_INLINE Samples<T, 4> sample4(Stream stream, u64 position) const { return draw_samples<4>(stream, position); }
    // For bernoulli only.
    ISORAND_INLINE Samples<T, 8> sample8(Stream stream, u64 position) const { return draw_samples<8>(stream, position); }

  protected:
    template <typename... Operands>
    ISORAND_INLINE explicit Distribution(Operands... operands) : sampler(hide_constant(operands)...) {}

  private:
    template <typename Derived, typename Sample, int width, typename... Parameters>
    friend __device__ Samples<Sample, width> sample_lanes(Stream, u64, Parameters...);

    using Selected = Sampler<Tag, DType<T>::kind, DType<T>::bit_count>;
    Selected sampler;

    template <int width>
    ISORAND_INLINE Samples<T, width> draw_samples(Stream stream, u64 position) const {
#ifdef __CUDA_ARCH__
        Attempt<typename Selected::Operand> attempts[width];
        u64 group_index = position / Selected::group_size;
        auto blocks = Selected::compute_blocks(stream.key, stream.c3, group_index);
        bool is_any_deferred = sampler.compute_fast(attempts, blocks, stream.key, stream.c3, group_index, position);
        return replace_deferred(attempts, is_any_deferred, position % width != 0, stream, position);
#else
        return {};
#endif
    }

    // Return the samples of `attempts`, from `position` on. If `is_unaligned`, all are replaced.
    template <typename Operand, int width>
    ISORAND_INLINE Samples<T, width> replace_deferred(
        Attempt<Operand> (&attempts)[width], bool is_any_deferred, bool is_unaligned, Stream stream, u64 position
    ) const {
        Samples<T, width> samples{};
#ifdef __CUDA_ARCH__
        if (__builtin_expect(is_any_deferred || is_unaligned, 0)) {
            u32 mask = width == 1 || is_unaligned ? (1u << width) - 1 : 0;
#pragma unroll
            for (int i = 0; i < width; i++) mask |= attempts[i].is_deferred ? 1u << i : 0;
            // The threads of a warp share each call, even if they have deferred different lanes.
#pragma unroll 1
            do {
                int lane = width == 1 ? 0 : __ffs(mask) - 1;
                auto exact = sampler.compute_exact(stream.key, stream.c3, position + lane);
#pragma unroll
                for (int i = 0; i < width; i++) attempts[i].sample = i == lane ? exact : attempts[i].sample;
                mask &= mask - 1;
            } while (width > 1 && mask);
        }
#pragma unroll
        for (int i = 0; i < width; i++) samples.values[i] = DType<T>::convert_operand(attempts[i].sample);
#endif
        return samples;
    }
};

// `type` is Result if one of Parameters is a Samples, and is otherwise not defined.
template <typename Result, typename... Parameters>
struct IfAnyLanes {};
template <typename Result, typename First, typename... Rest>
struct IfAnyLanes<Result, First, Rest...> : IfAnyLanes<Result, Rest...> {};
template <typename Result, typename T, int width, typename... Rest>
struct IfAnyLanes<Result, Samples<T, width>, Rest...> { using type = Result; };

template <int width, typename T>
ISORAND_INLINE T get_lane(T parameter, int) { return parameter; }
template <int width, typename T, int parameter_width>
ISORAND_INLINE T get_lane(Samples<T, parameter_width> parameter, int lane) {
    static_assert(parameter_width == width, "isorand: this parameter must have one value for each sample");
    return parameter[lane];
}

// Single samples of the class Derived, each with its own parameters, from the same blocks.
template <typename Derived, typename Sample, int width, typename... Parameters>
ISORAND_INLINE Samples<Sample, width> sample_lanes(Stream stream, u64 position, Parameters... parameters) {
    Samples<Sample, width> samples{};
#ifdef __CUDA_ARCH__
    using Selected = typename Derived::Selected;
    u64 group_index = position / Selected::group_size, start = position % Selected::group_size / width * width;
    auto blocks = Selected::compute_blocks(stream.key, stream.c3, group_index);
#pragma unroll
    for (int lane = 0; lane < width; lane++) {
        Derived distribution(get_lane<width>(parameters, lane)...);
        Attempt<typename Selected::Operand> attempt[1];
        bool is_deferred = distribution.sampler.compute_fast(attempt, blocks, stream.key, stream.c3, group_index, start + lane);
        samples.values[lane] = distribution.replace_deferred(attempt, is_deferred, position % width != 0, stream, position + lane)[0];
    }
#endif
    return samples;
}

@DISTRIBUTION_TAGS@

@DEFINITIONS@

#ifdef __CUDA_ARCH__
@SPECIALIZATIONS@
#endif

}  // namespace detail

// The stream of `rng.fold_in(number)`. A negative `number` is taken modulo 2^64.
ISORAND_INLINE Stream fold_in(Stream stream, detail::Integer number) {
    return detail::derive_child_stream(stream.key, stream.c3, number.low, @FOLD_IN_DOMAIN@u);
}

// The stream of `rng.spawn(index + 1)[index]`, for a generator that has not spawned before.
ISORAND_INLINE Stream spawn(Stream stream, detail::Integer index) {
    return detail::derive_child_stream(stream.key, stream.c3, index.low, @SPAWN_DOMAIN@u);
}

@FUNCTIONS@

}  // namespace @VERSION_NAMESPACE@
}  // namespace @ENGINE@
}  // namespace isorand

#undef ISORAND_BLOCK
#undef ISORAND_INLINE
#endif
