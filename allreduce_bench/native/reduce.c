/* Elementwise reductions that round, wrap and spread NaN as numpy's do. The loops are written for
 * the compiler to vectorise, once portably and once for AVX2. */
#include <string.h>

#include "native.h"

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float from_bfloat16(uint16_t bits) { return from_bits((uint32_t)bits << 16); }

/* Rounds to nearest, ties to even. A NaN here comes from bfloat16 operands or is the processor's
 * default, so its low half is zero and rounding leaves it a NaN. */
static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = to_bits(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline float from_float16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, rest = bits & 0x7fff;
    if (rest >= 0x7c00) return from_bits(sign | 0x7f800000 | rest << 13);
    if (rest < 0x0400) return from_bits(sign | to_bits(rest * 0x1p-24f));
    return from_bits(sign | ((rest << 13) + (112u << 23)));
}

static inline uint16_t to_float16(float value) {
    uint32_t sign = to_bits(value) >> 16 & 0x8000, rest = to_bits(value) & 0x7fffffff;
    if (rest > 0x7f800000) return sign | 0x7e00;
    if (rest >= to_bits(65520.0f)) return sign | 0x7c00;
    /* Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this addition rounds them. */
    if (rest < to_bits(0x1p-14f)) return sign | (to_bits(from_bits(rest) + 0.5f) - to_bits(0.5f));
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

#define SAME(value) (value)

#define COMBINE(name, Stored, Wide, load, store, expression)                              \
    TARGET static int name(const void *left, const void *right, void *out, size_t count) { \
        _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++) {                         \
            Wide a = load(((const Stored *)left)[i]), b = load(((const Stored *)right)[i]); \
            ((Stored *)out)[i] = store(expression);                                       \
        }                                                                                 \
        return 0;                                                                         \
    }

/* `Wrapping` is unsigned for integers, whose overflow would otherwise be undefined. */
#define KERNELS(name, Stored, Wide, Wrapping, load, store)                        \
    COMBINE(name##_sum, Stored, Wrapping, load, store, a + b)                     \
    COMBINE(name##_prod, Stored, Wrapping, load, store, a * b)                    \
    COMBINE(name##_min, Stored, Wide, load, store, (a < b) | (a != a) ? a : b)    \
    COMBINE(name##_max, Stored, Wide, load, store, (a > b) | (a != a) ? a : b)    \
    TARGET static int name##_divide(void *values, size_t count, size_t divisor) { \
        for (Stored *value = values; value < (Stored *)values + count; value++)   \
            *value = store(load(*value) / (Wide)divisor);                         \
        return 0;                                                                 \
    }

#define KERNELS_BUT_FLOAT16(set)                                                   \
    KERNELS(set##_bfloat16, uint16_t, float, float, from_bfloat16, to_bfloat16)    \
    KERNELS(set##_float32, float, float, float, SAME, SAME)                        \
    KERNELS(set##_float64, double, double, double, SAME, SAME)                     \
    KERNELS(set##_int8, int8_t, int32_t, uint8_t, SAME, SAME)                      \
    KERNELS(set##_uint8, uint8_t, int32_t, uint8_t, SAME, SAME)                    \
    KERNELS(set##_int32, int32_t, int32_t, uint32_t, SAME, SAME)                   \
    KERNELS(set##_int64, int64_t, int64_t, uint64_t, SAME, SAME)

#define ENTRY(dtype, name) \
    {dtype, {name##_sum, name##_prod, name##_min, name##_max}, name##_divide}
#define TABLE(set)                                                                 \
    {ENTRY("float16", set##_float16), ENTRY("bfloat16", set##_bfloat16),           \
     ENTRY("float32", set##_float32), ENTRY("float64", set##_float64),             \
     ENTRY("int8", set##_int8), ENTRY("uint8", set##_uint8),                       \
     ENTRY("int32", set##_int32), ENTRY("int64", set##_int64)}

#define TARGET
KERNELS(portable_float16, uint16_t, float, float, from_float16, to_float16)
KERNELS_BUT_FLOAT16(portable)
const Kernels portable_kernels[] = TABLE(portable);
#undef TARGET

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
KERNELS_BUT_FLOAT16(avx2)

/* Compilers do not find the float16 conversion instructions by themselves. */
#define LOAD8(base) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)((const uint16_t *)base + i)))
#define STORE8(base, values) \
    _mm_storeu_si128((__m128i *)((uint16_t *)base + i), _mm256_cvtps_ph(values, 0))
#define KEEP_NAN(values) _mm256_blendv_ps(values, a, _mm256_cmp_ps(a, a, _CMP_UNORD_Q))
#define COMBINE_FLOAT16(op, expression)                                                            \
    TARGET static int avx2_float16_##op(const void *left, const void *right, void *out, size_t n) { \
        size_t i = 0;                                                                              \
        for (; i + 8 <= n; i += 8) {                                                               \
            __m256 a = LOAD8(left), b = LOAD8(right);                                              \
            STORE8(out, expression);                                                               \
        }                                                                                          \
        _mm256_zeroupper();                                                                        \
        return portable_float16_##op((const uint16_t *)left + i, (const uint16_t *)right + i,      \
                                     (uint16_t *)out + i, n - i);                                  \
    }
COMBINE_FLOAT16(sum, a + b)
COMBINE_FLOAT16(prod, a * b)
COMBINE_FLOAT16(min, KEEP_NAN(_mm256_min_ps(a, b)))
COMBINE_FLOAT16(max, KEEP_NAN(_mm256_max_ps(a, b)))

TARGET static int avx2_float16_divide(void *values, size_t count, size_t divisor) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) STORE8(values, LOAD8(values) / (float)divisor);
    _mm256_zeroupper();
    return portable_float16_divide((uint16_t *)values + i, count - i, divisor);
}

static const Kernels avx2_kernels[] = TABLE(avx2);

const Kernels *best_kernels(void) {
    unsigned eax, ebx, ecx, edx;
    int has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
    return has_f16c && __builtin_cpu_supports("avx2") ? avx2_kernels : portable_kernels;
}
#else
const Kernels *best_kernels(void) { return portable_kernels; }
#endif

/* MPI passes a user function no state, so there is one for each dtype and op. */
static const Kernels *user_kernels;
#define USER_FUNCTION(half, op)                                                    \
    static void user_##half##_##op(void *term, void *total, int *count, void *datatype) { \
        user_kernels[half].combine[op](term, total, total, *count);                \
    }
#define USER_FUNCTIONS(half) \
    USER_FUNCTION(half, SUM) USER_FUNCTION(half, PROD) USER_FUNCTION(half, MIN) USER_FUNCTION(half, MAX)
USER_FUNCTIONS(0)
USER_FUNCTIONS(1)

UserFunction user_function(size_t dtype, size_t op) {
    static const UserFunction functions[HALF_COUNT][OP_COUNT] = {
        {user_0_SUM, user_0_PROD, user_0_MIN, user_0_MAX},
        {user_1_SUM, user_1_PROD, user_1_MIN, user_1_MAX},
    };
    user_kernels = best_kernels();
    return functions[dtype][op];
}

int copy_bytes(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return 0;
}
