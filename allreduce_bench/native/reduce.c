/* Elementwise reductions that wrap and spread NaN as numpy's do. The half dtypes accumulate in
 * float32 and round once. Each kernel is compiled once per instruction set, and leaves the last few
 * elements to a scalar one. In a mean it leaves all from the first sum that is not finite. */
#include <string.h>

#include "native.h"
#include "wide.h"

#define SAME(value) (value)
#define OPS(name) {name##_sum, name##_prod, name##_min, name##_max}
#define TABLE(set)                                                                       \
    static const Kernel set##_kernels[DTYPE_COUNT][AVG] = {                              \
        OPS(set##_float16), OPS(set##_bfloat16), OPS(set##_float32), OPS(set##_float64), \
        OPS(set##_int8),    OPS(set##_uint8),    OPS(set##_int32),   OPS(set##_int64)};
#define PARAMETERS \
    const char *const *terms, size_t term_count, size_t offset, char *out, size_t count, size_t divisor

#define WIDE_MEAN(dtype, Stored, Wide)                                                          \
    static inline Stored wide_mean_##dtype(const char *const *terms, size_t term_count,         \
                                           size_t offset, size_t divisor) {                     \
        Wide sum = widen_##dtype(*(const Stored *)(terms[0] + offset));                         \
        for (size_t term = 1; term < term_count; term++)                                        \
            sum += widen_##dtype(*(const Stored *)(terms[term] + offset));                      \
        return mean_##dtype(sum, divisor);                                                      \
    }
EACH_WIDE_FORM(WIDE_MEAN)

/* A mean is taken in the wide form for integers, and for floats whose plain sum is not finite. */
#define SCALAR(dtype, op, Stored, Wide, load, store, expression)                                \
    __attribute__((noinline)) static void scalar_##dtype##_##op(PARAMETERS) {                   \
        const int is_integer = (Wide)0.5 == 0;                                                  \
        for (size_t i = 0; i < count; i++, offset += sizeof(Stored)) {                          \
            Wide a = load(*(const Stored *)(terms[0] + offset));                                \
            for (size_t term = 1; term < term_count && !(is_integer && divisor > 1); term++) {  \
                Wide b = load(*(const Stored *)(terms[term] + offset));                         \
                a = expression;                                                                 \
            }                                                                                   \
            if (divisor == 1) ((Stored *)out)[i] = store(a);                                    \
            else if (!is_integer && a - a == 0) ((Stored *)out)[i] = store(a / divisor);        \
            else ((Stored *)out)[i] = wide_mean_##dtype(terms, term_count, offset, divisor);    \
        }                                                                                       \
    }
/* `Wrapping` is unsigned for integers, whose overflow would otherwise be undefined. */
#define SCALARS(dtype, Stored, Wide, Wrapping, load, store)                      \
    SCALAR(dtype, sum, Stored, Wide, load, store, (Wrapping)a + (Wrapping)b)     \
    SCALAR(dtype, prod, Stored, Wide, load, store, (Wrapping)a * (Wrapping)b)    \
    SCALAR(dtype, min, Stored, Wide, load, store, (a < b) | (a != a) ? a : b)    \
    SCALAR(dtype, max, Stored, Wide, load, store, (a > b) | (a != a) ? a : b)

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

/* No sum of float16 values overflows the float32 in which it is held. */
enum { MAY_OVERFLOW_PLAIN = 1, MAY_OVERFLOW_BFLOAT16 = 1, MAY_OVERFLOW_FLOAT16 = 0 };

#define KERNEL(set, name, Stored, Lane, FORM, expression)                                         \
    TARGET static void set##_##name(PARAMETERS) {                                                 \
        typedef VECTOR(Lane) Vector;                                                              \
        typedef VECTOR(uint32_t) Words __attribute__((unused));                                   \
        const size_t strip = 2 * WIDTH / sizeof(Lane);                                            \
        const int is_integer = (Lane)0.5 == 0; /* no instruction divides a vector of those */     \
        const Lane exact_factor = divisor > 1 && !(divisor & (divisor - 1)) ? 1.0 / divisor : 0;  \
        for (; count >= strip && !(is_integer && divisor > 1); count -= strip) {                  \
            Vector x, y, next_x, next_y, a, b;                                                    \
            LOAD_##FORM(terms[0] + offset, x, y);                                                 \
            for (size_t term = 1; term < term_count; term++) {                                    \
                LOAD_##FORM(terms[term] + offset, next_x, next_y);                                \
                a = x, b = next_x, x = (Vector)(expression);                                      \
                a = y, b = next_y, y = (Vector)(expression);                                      \
            }                                                                                     \
            if (!is_integer && divisor > 1) {                                                     \
                a = x + y; /* a - a is zero in every bit unless a sum is not finite */            \
                if (MAY_OVERFLOW_##FORM && __builtin_expect(HAS_A_BIT_SET(a - a), 0)) break;      \
                if (exact_factor) x *= exact_factor, y *= exact_factor;                           \
                else x /= (Lane)divisor, y /= (Lane)divisor;                                      \
            }                                                                                     \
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
#define HAS_A_BIT_SET(x) (AS(uint64_t, x)[0] | AS(uint64_t, x)[1])
#define LANE(from, i) from_float16(((const uint16_t *)(from))[i])
#define WIDEN(from) (Vector){LANE(from, 0), LANE(from, 1), LANE(from, 2), LANE(from, 3)}
#define NARROW(to, x) \
    memcpy(to, (uint16_t[]){to_float16(x[0]), to_float16(x[1]), to_float16(x[2]), to_float16(x[3])}, 8)
INSTRUCTION_SET(portable)
#undef TARGET
#undef WIDTH
#undef LEAVE_VECTORS
#undef HAS_A_BIT_SET
#undef WIDEN
#undef NARROW

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define LEAVE_VECTORS _mm256_zeroupper()
#define TARGET __attribute__((target("avx2,f16c")))
#define WIDTH 32
#define HAS_A_BIT_SET(x) !_mm256_testz_si256((__m256i)(x), (__m256i)(x))
#define WIDEN(from) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from)))
#define NARROW(to, x) _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(x, 0))
INSTRUCTION_SET(avx2)
#undef TARGET
#undef WIDTH
#undef HAS_A_BIT_SET
#undef WIDEN
#undef NARROW

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq")))
#define WIDTH 64
#define HAS_A_BIT_SET(x) _mm512_test_epi32_mask((__m512i)(x), (__m512i)(x))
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
