/* Converting float16 and bfloat16 to and from float32. */
#pragma once
#include <stdint.h>
#include <string.h>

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
