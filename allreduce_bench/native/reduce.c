/* Elementwise reductions that wrap and spread NaN as numpy's do. The half dtypes accumulate in
 * float32 and round once. Each kernel is compiled once per instruction set, and leaves the last few
 * elements to a scalar one. */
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
#define OPS(name) {name##_sum, name##_prod, name##_min, name##_max}
#define TABLE(set)                                                                       \
    static const Kernel set##_kernels[DTYPE_COUNT][AVG] = {                              \
        OPS(set##_float16), OPS(set##_bfloat16), OPS(set##_float32), OPS(set##_float64), \
        OPS(set##_int8),    OPS(set##_uint8),    OPS(set##_int32),   OPS(set##_int64)};
#define PARAMETERS \
    const char *const *terms, size_t term_count, size_t offset, char *out, size_t count, size_t divisor

#define SCALAR(name, Stored, Wide, load, store, expression)                                  \
    __attribute__((noinline)) static void scalar_##name(PARAMETERS) {                        \
        for (size_t i = 0; i < count; i++) {                                                 \
            Wide a = load(((const Stored *)(terms[0] + offset))[i]);                         \
            for (size_t term = 1; term < term_count; term++) {                               \
                Wide b = load(((const Stored *)(terms[term] + offset))[i]);                  \
                a = expression;                                                              \
            }                                                                                \
            ((Stored *)out)[i] = store(divisor > 1 ? a / (__typeof__(a + 0))divisor : a);    \
        }                                                                                    \
    }
/* `Wrapping` is unsigned for integers, whose overflow would otherwise be undefined. */
#define SCALARS(dtype, Stored, Wide, Wrapping, load, store)                      \
    SCALAR(dtype##_sum, Stored, Wide, load, store, (Wrapping)a + (Wrapping)b)    \
    SCALAR(dtype##_prod, Stored, Wide, load, store, (Wrapping)a * (Wrapping)b)   \
    SCALAR(dtype##_min, Stored, Wide, load, store, (a < b) | (a != a) ? a : b)   \
    SCALAR(dtype##_max, Stored, Wide, load, store, (a > b) | (a != a) ? a : b)

SCALARS(float16, uint16_t, float, float, from_float16, to_float16)
SCALARS(bfloat16, uint16_t, float, float, from_bfloat16, to_bfloat16)
SCALARS(float32, float, float, float, SAME, SAME)
SCALARS(float64, double, double, double, SAME, SAME)
SCALARS(int8, int8_t, int8_t, uint8_t, SAME, SAME)
SCALARS(uint8, uint8_t, uint8_t, uint8_t, SAME, SAME)
SCALARS(int32, int32_t, int32_t, uint32_t, SAME, SAME)
SCALARS(int64, int64_t, int64_t, uint64_t, SAME, SAME)

/* A strip is two vectors of totals, which stay in registers while every term passes by. */
#define VECTOR(Lane) __attribute__((vector_size(WIDTH), aligned(1), may_alias)) Lane
#define AS(Lane, vector) ((__attribute__((vector_size(WIDTH))) Lane)(vector))
#define BLEND(mask, a, b) (((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b)))

#define LOAD_PLAIN(from, x, y) x = ((const Vector *)(from))[0], y = ((const Vector *)(from))[1]
#define STORE_PLAIN(to, x, y) ((Vector *)(to))[0] = x, ((Vector *)(to))[1] = y

/* The even elements go in one vector and the odd in the other, which needs no shuffle. */
#define LOAD_BFLOAT16(from, x, y) \
    x = (Vector)(*(const Words *)(from) << 16), y = (Vector)(*(const Words *)(from) & 0xffff0000)
#define ROUNDED(x) ((Words)x + 0x7fff + ((Words)x >> 16 & 1))
#define STORE_BFLOAT16(to, x, y) *(Words *)(to) = ROUNDED(x) >> 16 | (ROUNDED(y) & 0xffff0000)

#define KERNEL(set, name, Stored, Lane, FORM, expression)                                         \
    TARGET static void set##_##name(PARAMETERS) {                                                 \
        typedef VECTOR(Lane) Vector;                                                              \
        typedef VECTOR(uint32_t) Words __attribute__((unused));                                   \
        const size_t strip = 2 * WIDTH / sizeof(Lane);                                            \
        const int is_integer = (Lane)0.5 == 0; /* no instruction divides a vector of those */     \
        for (; count >= strip && !(is_integer && divisor > 1); count -= strip) {                  \
            Vector x, y, next_x, next_y, a, b;                                                    \
            LOAD_##FORM(terms[0] + offset, x, y);                                                 \
            for (size_t term = 1; term < term_count; term++) {                                    \
                LOAD_##FORM(terms[term] + offset, next_x, next_y);                                \
                a = x, b = next_x, x = (Vector)(expression);                                      \
                a = y, b = next_y, y = (Vector)(expression);                                      \
            }                                                                                     \
            if (!is_integer && divisor > 1) x /= (Lane)divisor, y /= (Lane)divisor;               \
            STORE_##FORM(out, x, y);                                                              \
            offset += strip * sizeof(Stored), out += strip * sizeof(Stored);                      \
        }                                                                                         \
        LEAVE_VECTORS;                                                                            \
        if (count) scalar_##name(terms, term_count, offset, out, count, divisor);                 \
    }
#define KERNELS(set, dtype, Stored, Lane, Wrapping, FORM)                              \
    KERNEL(set, dtype##_sum, Stored, Lane, FORM, AS(Wrapping, a) + AS(Wrapping, b))    \
    KERNEL(set, dtype##_prod, Stored, Lane, FORM, AS(Wrapping, a) * AS(Wrapping, b))   \
    KERNEL(set, dtype##_min, Stored, Lane, FORM, BLEND((a < b) | (a != a), a, b))      \
    KERNEL(set, dtype##_max, Stored, Lane, FORM, BLEND((a > b) | (a != a), a, b))
#define INSTRUCTION_SET(set)                                  \
    KERNELS(set, float16, uint16_t, float, float, FLOAT16)    \
    KERNELS(set, bfloat16, uint16_t, float, float, BFLOAT16)  \
    KERNELS(set, float32, float, float, float, PLAIN)         \
    KERNELS(set, float64, double, double, double, PLAIN)      \
    KERNELS(set, int8, int8_t, int8_t, uint8_t, PLAIN)        \
    KERNELS(set, uint8, uint8_t, uint8_t, uint8_t, PLAIN)     \
    KERNELS(set, int32, int32_t, int32_t, uint32_t, PLAIN)    \
    KERNELS(set, int64, int64_t, int64_t, uint64_t, PLAIN)    \
    TABLE(set)

#define LOAD_FLOAT16(from, x, y) x = WIDEN(from), y = WIDEN(from + WIDTH / 2)
#define STORE_FLOAT16(to, x, y) NARROW(to, x), NARROW(to + WIDTH / 2, y)

#define TARGET
#define WIDTH 16
#define LEAVE_VECTORS
#define LANE(from, i) from_float16(((const uint16_t *)(from))[i])
#define WIDEN(from) (Vector){LANE(from, 0), LANE(from, 1), LANE(from, 2), LANE(from, 3)}
#define NARROW(to, x) \
    memcpy(to, (uint16_t[]){to_float16(x[0]), to_float16(x[1]), to_float16(x[2]), to_float16(x[3])}, 8)
INSTRUCTION_SET(portable)
#undef TARGET
#undef WIDTH
#undef LEAVE_VECTORS
#undef WIDEN
#undef NARROW

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define LEAVE_VECTORS _mm256_zeroupper()
#define TARGET __attribute__((target("avx2,f16c")))
#define WIDTH 32
#define WIDEN(from) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from)))
#define NARROW(to, x) _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(x, 0))
INSTRUCTION_SET(avx2)
#undef TARGET
#undef WIDTH
#undef WIDEN
#undef NARROW

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq")))
#define WIDTH 64
#define WIDEN(from) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from)))
#define NARROW(to, x) _mm256_storeu_si256((void *)(to), _mm512_cvtps_ph(x, 0))
INSTRUCTION_SET(avx512)

int best_instruction_set(void) {
    unsigned eax, ebx, ecx, edx;
    int has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
    if (!has_f16c || !__builtin_cpu_supports("avx2")) return PORTABLE;
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") ? AVX512 : AVX2;
}

static const Kernel (*const sets[])[AVG] = {portable_kernels, avx2_kernels, avx512_kernels};
#else
int best_instruction_set(void) { return PORTABLE; }

static const Kernel (*const sets[])[AVG] = {portable_kernels};
#endif

Kernel kernel_for(int instruction_set, size_t dtype, size_t op) {
    return sets[instruction_set][dtype][op == AVG ? SUM : op];
}

size_t itemsize_of(size_t dtype) {
    static const size_t itemsizes[DTYPE_COUNT] = {2, 2, 4, 8, 1, 1, 4, 8};
    return itemsizes[dtype];
}

int combine_pair(Kernel kernel, const char *a, const char *b, char *out, size_t count) {
    kernel((const char *[]){a, b}, 2, 0, out, count, 1);
    return 0;
}

int divide_values(Kernel kernel, char *values, size_t count, size_t divisor) {
    kernel((const char *[]){values}, 1, 0, values, count, divisor);
    return 0;
}

int copy_bytes(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return 0;
}

/* MPI passes a user function no state, so there is one for each dtype and op. */
static int users_set;
#define USER_FUNCTION(half, op)                                                           \
    static void user_##half##_##op(void *term, void *total, int *count, void *datatype) { \
        combine_pair(kernel_for(users_set, half, op), term, total, total, *count);        \
    }
#define USER_FUNCTIONS(half) \
    USER_FUNCTION(half, SUM) USER_FUNCTION(half, PROD) USER_FUNCTION(half, MIN) USER_FUNCTION(half, MAX)
USER_FUNCTIONS(0)
USER_FUNCTIONS(1)

UserFunction user_function(size_t dtype, size_t op) {
    static const UserFunction functions[HALF_COUNT][AVG] = {
        {user_0_SUM, user_0_PROD, user_0_MIN, user_0_MAX},
        {user_1_SUM, user_1_PROD, user_1_MIN, user_1_MAX},
    };
    users_set = best_instruction_set();
    return functions[dtype][op == AVG ? SUM : op];
}
