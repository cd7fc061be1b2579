/* Elementwise reductions that wrap and propagate NaN as numpy's do. The half dtypes accumulate in float32
 * and round once. Each vector kernel is compiled once per instruction set, and leaves the last few elements
 * to a scalar kernel. In a mean, the scalar kernel takes over at the first sum that is not finite. */
#include "dtypes.h"
#include "native.h"

#define from_plain(value) (value)
#define to_plain(value) (value)
#define PARAMETERS \
    const char *const *terms, size_t term_count, size_t offset, char *out, size_t count, size_t divisor

/* Defines a function that returns the mean of one element of every term, summed in the wide form. */
#define WIDE_MEAN(dtype, Stored, Wide, ...)                                             \
    static inline Stored wide_mean_##dtype(const char *const *terms, size_t term_count, \
                                           size_t offset, size_t divisor) {             \
        Wide sum = widen_##dtype(*(const Stored *)(terms[0] + offset));                 \
        for (size_t term = 1; term < term_count; term++)                                \
            sum += widen_##dtype(*(const Stored *)(terms[term] + offset));              \
        return mean_##dtype(sum, divisor);                                              \
    }
EACH_DTYPE(WIDE_MEAN)

/* Defines a scalar kernel. A mean is taken in the wide form for integers, and for floats whose
 * plain sum is not finite. */
#define SCALAR(dtype, op, Stored, Total, form, expression)                                     \
    __attribute__((noinline)) static void scalar_##dtype##_##op(PARAMETERS) {                  \
        const int is_integer = (Total)0.5 == 0;                                                \
        for (size_t i = 0; i < count; i++, offset += sizeof(Stored)) {                         \
            Total a = from_##form(*(const Stored *)(terms[0] + offset));                       \
            for (size_t term = 1; term < term_count && !(is_integer && divisor > 1); term++) { \
                Total b = from_##form(*(const Stored *)(terms[term] + offset));                \
                a = expression;                                                                \
            }                                                                                  \
            if (divisor == 1) ((Stored *)out)[i] = to_##form(a);                               \
            else if (!is_integer && a - a == 0) ((Stored *)out)[i] = to_##form(a / divisor);   \
            else ((Stored *)out)[i] = wide_mean_##dtype(terms, term_count, offset, divisor);   \
        }                                                                                      \
    }
#define SCALARS(dtype, Stored, Wide, Total, Wrapping, form, ...)        \
    SCALAR(dtype, sum, Stored, Total, form, (Wrapping)a + (Wrapping)b)  \
    SCALAR(dtype, prod, Stored, Total, form, (Wrapping)a * (Wrapping)b) \
    SCALAR(dtype, min, Stored, Total, form, (a < b) | (a != a) ? a : b) \
    SCALAR(dtype, max, Stored, Total, form, (a > b) | (a != a) ? a : b)
EACH_DTYPE(SCALARS)

#define VECTOR(Total) __attribute__((vector_size(WIDTH), aligned(1), may_alias)) Total
#define AS(Total, vector) ((__attribute__((vector_size(WIDTH))) Total)(vector))
#define BLEND(mask, a, b) (((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b)))

#define LOAD_plain(from, x, y) x = ((const Vector *)(from))[0], y = ((const Vector *)(from))[1]
#define STORE_plain(to, x, y) ((Vector *)(to))[0] = x, ((Vector *)(to))[1] = y

/* The even elements go in one vector and the odd in the other, which needs no shuffle. */
#define LOAD_bfloat16(from, x, y) \
    x = (Vector)(*(const Words *)(from) << 16), y = (Vector)(*(const Words *)(from) & 0xffff0000)
#define ROUNDED(x) ((Words)x + 0x7fff + ((Words)x >> 16 & 1))
#define STORE_bfloat16(to, x, y) *(Words *)(to) = ROUNDED(x) >> 16 | (ROUNDED(y) & 0xffff0000)

/* No sum of float16 values overflows the float32 in which it is held. */
enum { MAY_OVERFLOW_plain = 1, MAY_OVERFLOW_bfloat16 = 1, MAY_OVERFLOW_float16 = 0 };

/* Defines a vector kernel. A strip is two vectors of totals, which stay in registers for all the terms. */
#define KERNEL(set, name, Stored, Total, form, expression)                                        \
    TARGET static void set##_##name(PARAMETERS) {                                                 \
        typedef VECTOR(Total) Vector;                                                             \
        typedef VECTOR(uint32_t) Words __attribute__((unused));                                   \
        const size_t strip = 2 * WIDTH / sizeof(Total);                                           \
        const int is_integer = (Total)0.5 == 0; /* no instruction divides a vector of those */    \
        const Total exact_factor = divisor > 1 && !(divisor & (divisor - 1)) ? 1.0 / divisor : 0; \
        for (; count >= strip && !(is_integer && divisor > 1); count -= strip) {                  \
            Vector x, y, next_x, next_y, a, b;                                                    \
            LOAD_##form(terms[0] + offset, x, y);                                                 \
            for (size_t term = 1; term < term_count; term++) {                                    \
                LOAD_##form(terms[term] + offset, next_x, next_y);                                \
                a = x, b = next_x, x = (Vector)(expression);                                      \
                a = y, b = next_y, y = (Vector)(expression);                                      \
            }                                                                                     \
            if (!is_integer && divisor > 1) {                                                     \
                a = x + y; /* a - a is zero in every bit unless a sum is not finite */            \
                if (MAY_OVERFLOW_##form && __builtin_expect(HAS_A_BIT_SET(a - a), 0)) break;      \
                if (exact_factor) x *= exact_factor, y *= exact_factor;                           \
                else x /= (Total)divisor, y /= (Total)divisor;                                    \
            }                                                                                     \
            STORE_##form(out, x, y);                                                              \
            offset += strip * sizeof(Stored), out += strip * sizeof(Stored);                      \
        }                                                                                         \
        END_VECTOR_CODE;                                                                          \
        if (count) scalar_##name(terms, term_count, offset, out, count, divisor);                 \
    }
#define KERNELS(dtype, Stored, Wide, Total, Wrapping, form, set)                      \
    KERNEL(set, dtype##_sum, Stored, Total, form, AS(Wrapping, a) + AS(Wrapping, b))  \
    KERNEL(set, dtype##_prod, Stored, Total, form, AS(Wrapping, a) * AS(Wrapping, b)) \
    KERNEL(set, dtype##_min, Stored, Total, form, BLEND((a < b) | (a != a), a, b))    \
    KERNEL(set, dtype##_max, Stored, Total, form, BLEND((a > b) | (a != a), a, b))
#define TABLE_ROW(dtype, Stored, Wide, Total, Wrapping, form, set) \
    {set##_##dtype##_sum, set##_##dtype##_prod, set##_##dtype##_min, set##_##dtype##_max},
#define INSTRUCTION_SET(set) \
    EACH_DTYPE(KERNELS, set) static const Kernel set##_kernels[DTYPE_COUNT][AVG] = {EACH_DTYPE(TABLE_ROW, set)};

#define LOAD_float16(from, x, y) x = WIDEN(from), y = WIDEN(from + WIDTH / 2)
#define STORE_float16(to, x, y) NARROW(to, x), NARROW(to + WIDTH / 2, y)

#define TARGET
#define WIDTH 16
#define END_VECTOR_CODE
#define HAS_A_BIT_SET(x) (AS(uint64_t, x)[0] | AS(uint64_t, x)[1])
#define LANE(from, i) from_float16(((const uint16_t *)(from))[i])
#define WIDEN(from) (Vector){LANE(from, 0), LANE(from, 1), LANE(from, 2), LANE(from, 3)}
#define NARROW(to, x) \
    memcpy(to, (uint16_t[]){to_float16(x[0]), to_float16(x[1]), to_float16(x[2]), to_float16(x[3])}, 8)
INSTRUCTION_SET(portable)
#undef TARGET
#undef WIDTH
#undef END_VECTOR_CODE
#undef HAS_A_BIT_SET
#undef WIDEN
#undef NARROW

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define END_VECTOR_CODE _mm256_zeroupper()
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

#define ITEMSIZE(dtype, Stored, ...) sizeof(Stored),
size_t itemsize_of(size_t dtype) {
    static const size_t itemsizes[] = {EACH_DTYPE(ITEMSIZE)};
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

/* MPI has no half dtypes, so it reduces them with user functions, which are for MPI_Op_create. It passes
 * them no state, so there is one for each dtype and op. */
static int user_instruction_set;
#define USER_FUNCTION(half, op)                                                                       \
    static void user_##half##_##op(void *term, void *total, int *count, void *datatype) {             \
        combine_pair(kernel_for(user_instruction_set, DTYPE_##half, op), term, total, total, *count); \
    }
#define USER_FUNCTIONS(half) \
    USER_FUNCTION(half, SUM) USER_FUNCTION(half, PROD) USER_FUNCTION(half, MIN) USER_FUNCTION(half, MAX)
USER_FUNCTIONS(float16)
USER_FUNCTIONS(bfloat16)

UserFunction user_function(size_t dtype, size_t op) {
    static const UserFunction functions[][AVG] = {
        [DTYPE_float16] = {user_float16_SUM, user_float16_PROD, user_float16_MIN, user_float16_MAX},
        [DTYPE_bfloat16] = {user_bfloat16_SUM, user_bfloat16_PROD, user_bfloat16_MIN, user_bfloat16_MAX},
    };
    user_instruction_set = best_instruction_set();
    return functions[dtype][op == AVG ? SUM : op];
}
