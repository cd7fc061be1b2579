/* The steps of a reduction whose partial results travel in messages. comm/wide.py explains them. */
#include "dtypes.h"
#include "native.h"

/* Returns whether a partial result in the dtype itself could be rounded too early, or overflow a mean. */
int needs_wide_form(size_t dtype, size_t op) {
    return op == AVG || (dtype <= DTYPE_bfloat16 && op != MIN && op != MAX);
}

#define WIDE_DTYPE(name, Stored, Wide, Total, ...)                       \
    (Total)0.5 == 0 ? (sizeof(Wide) == 4 ? DTYPE_int32 : DTYPE_int64) \
                    : (sizeof(Wide) == 4 ? DTYPE_float32 : DTYPE_float64),
size_t wide_dtype_of(size_t dtype) { return (const size_t[]){EACH_DTYPE(WIDE_DTYPE)}[dtype]; }

#define WIDE_ITEMSIZE(name, Stored, Wide, ...) sizeof(Wide),
size_t wide_itemsize_of(size_t dtype) { return (const size_t[]){EACH_DTYPE(WIDE_ITEMSIZE)}[dtype]; }

#define WIDEN_ALL(name, Stored, Wide, ...) \
    if (dtype == DTYPE_##name)             \
        for (size_t i = 0; i < count; i++) ((Wide *)wide)[i] = widen_##name(((const Stored *)values)[i]);
int widen_values(size_t dtype, const void *values, void *wide, size_t count) {
    EACH_DTYPE(WIDEN_ALL)
    return 0;
}

#define DIVIDE_ALL(name, Stored, Wide, ...) \
    if (dtype == DTYPE_##name)              \
        for (size_t i = 0; i < count; i++) ((Stored *)out)[i] = mean_##name(((const Wide *)sums)[i], ranks);
int means_of_wide_sums(size_t dtype, const void *sums, void *out, size_t count, size_t ranks) {
    EACH_DTYPE(DIVIDE_ALL)
    return 0;
}

/* Floats without their sign are ordered as their bits are. Both differences are negative only for a
 * magnitude between the limit and infinity. With no branch in it, the loop is vectorised. */
#define RETURN_WHETHER_LARGE(Bits)                                             \
    {                                                                          \
        const Bits without_sign = (Bits)-1 >> 1;                               \
        Bits signs = 0;                                                        \
        for (size_t i = 0; i < count; i++) {                                   \
            Bits magnitude = ((const Bits *)values)[i] & without_sign;         \
            signs |= (Bits)(limit - magnitude) & (Bits)(magnitude - infinity); \
        }                                                                      \
        return signs > without_sign;                                           \
    }
#define HAS_LARGE(set)                                                                            \
    static int set##_has_large(const void *values, size_t count, size_t itemsize, uint64_t limit, \
                               uint64_t infinity) {                                               \
        if (itemsize == 2) RETURN_WHETHER_LARGE(uint16_t)                                         \
        if (itemsize == 4) RETURN_WHETHER_LARGE(uint32_t)                                         \
        RETURN_WHETHER_LARGE(uint64_t)                                                            \
    }
HAS_LARGE(portable)
#ifdef __x86_64__
__attribute__((target("avx2"))) HAS_LARGE(avx2)
#endif

/* Sets `found` to whether any magnitude lies between two positive floats, which are given as their bits. */
int find_large_value(const void *values, size_t count, size_t itemsize, uint64_t limit, uint64_t infinity,
                     int64_t *found) {
    __typeof__(portable_has_large) *has_large = portable_has_large;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) has_large = avx2_has_large;
#endif
    *found = has_large(values, count, itemsize, limit, infinity);
    return 0;
}
