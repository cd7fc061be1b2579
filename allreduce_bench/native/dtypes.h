/* The dtypes that can be reduced, and their conversions. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

/* Nothing is wider than the 64-bit dtypes, so each value becomes two parts that are summed separately. */
typedef int64_t Int64Parts __attribute__((vector_size(16), aligned(8), may_alias));
typedef double Float64Parts __attribute__((vector_size(16), aligned(8), may_alias));

/* A row has the dtype's name, its type in memory, its wide form, the type in which a kernel accumulates, that
 * type made unsigned for integers (whose overflow would be undefined), and how a kernel loads and stores it.
 * A dtype's code is its row. The half dtypes come first. */
#define EACH_DTYPE(DO, ...)                                               \
    DO(float16, uint16_t, float, float, float, float16, __VA_ARGS__)      \
    DO(bfloat16, uint16_t, double, float, float, bfloat16, __VA_ARGS__)   \
    DO(float32, float, double, float, float, plain, __VA_ARGS__)          \
    DO(float64, double, Float64Parts, double, double, plain, __VA_ARGS__) \
    DO(int8, int8_t, int32_t, int8_t, uint8_t, plain, __VA_ARGS__)        \
    DO(uint8, uint8_t, int32_t, uint8_t, uint8_t, plain, __VA_ARGS__)     \
    DO(int32, int32_t, int64_t, int32_t, uint32_t, plain, __VA_ARGS__)    \
    DO(int64, int64_t, Int64Parts, int64_t, uint64_t, plain, __VA_ARGS__)
#define DTYPE_CODE(dtype, ...) DTYPE_##dtype,
enum { EACH_DTYPE(DTYPE_CODE) DTYPE_COUNT };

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

/* In a dtype's wide form, a sum over all ranks neither overflows nor underflows. `widen_DTYPE` converts a
 * value, and `mean_DTYPE` divides a wide sum and converts it back. comm/wide.py must give the same bits. */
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
