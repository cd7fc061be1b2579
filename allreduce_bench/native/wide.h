/* The wide form of each dtype, in which a sum over all ranks neither overflows nor underflows.
 * `widen_DTYPE` converts a value, and `mean_DTYPE` divides a wide sum and converts it back.
 * comm/wide.py does the same in numpy, and must give the same bits. */
#pragma once
#include <math.h>

#include "halves.h"

/* Nothing is wider than the 64-bit dtypes, so each value becomes two parts that are summed apart. */
typedef int64_t Int64Parts __attribute__((vector_size(16), aligned(8), may_alias));
typedef double Float64Parts __attribute__((vector_size(16), aligned(8), may_alias));

#define EACH_WIDE_FORM(DO)                                                     \
    DO(float16, uint16_t, float) DO(bfloat16, uint16_t, double)                \
    DO(float32, float, double) DO(float64, double, Float64Parts)               \
    DO(int8, int8_t, int32_t) DO(uint8, uint8_t, int32_t)                      \
    DO(int32, int32_t, int64_t) DO(int64, int64_t, Int64Parts)

static inline float widen_float16(uint16_t bits) { return from_float16(bits); }
static inline uint16_t mean_float16(float sum, size_t ranks) { return to_float16(sum / ranks); }

static inline double widen_bfloat16(uint16_t bits) { return from_bfloat16(bits); }
static inline uint16_t mean_bfloat16(double sum, size_t ranks) { return to_bfloat16(sum / ranks); }

#define BY_CONVERSION(dtype, Stored, Wide)                           \
    static inline Wide widen_##dtype(Stored value) { return value; } \
    static inline Stored mean_##dtype(Wide sum, size_t ranks) { return sum / (Wide)ranks; }
BY_CONVERSION(float32, float, double)
BY_CONVERSION(int8, int8_t, int32_t)
BY_CONVERSION(uint8, uint8_t, int32_t)
BY_CONVERSION(int32, int32_t, int64_t)

/* A large value is scaled down, which is exact. A small one is not, as it could underflow. */
static inline Float64Parts widen_float64(double value) {
    return fabs(value) > 0x1p900 ? (Float64Parts){value * 0x1p-32, 0} : (Float64Parts){0, value};
}

static inline double mean_float64(Float64Parts sum, size_t ranks) {
    return sum[0] != 0 ? (sum[0] + sum[1] * 0x1p-32) / ranks * 0x1p32 : sum[1] / ranks;
}

static inline Int64Parts widen_int64(int64_t value) { return (Int64Parts){value >> 32, value & 0xffffffff}; }

static inline int64_t mean_int64(Int64Parts sum, size_t ranks) {
    __int128 total = (__int128)sum[0] * 0x100000000 + sum[1];
    return total == (int64_t)total ? (int64_t)total / (int64_t)ranks : total / (int64_t)ranks;
}
