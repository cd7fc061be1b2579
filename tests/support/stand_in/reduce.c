/* NCCL's reductions, one element at a time. It shares no code with the product's kernels. */
#include <math.h>
#include <nccl.h>
#include <stdint.h>

#include "stand_in.h"

typedef struct {
    int exponent_bits, fraction_bits;
} Format;
static const Format NARROW[] = {
    [ncclFloat16] = {5, 10}, [ncclBfloat16] = {8, 7}, [ncclFloat8e4m3] = {4, 3}, [ncclFloat8e5m2] = {5, 2}};

size_t size_of(int datatype) {
    switch (datatype) {
    case ncclInt8: case ncclUint8: case ncclFloat8e4m3: case ncclFloat8e5m2: return 1;
    case ncclFloat16: case ncclBfloat16: return 2;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    default: return 0;
    }
}

/* The narrow floats are taken as finite, which is all that a right input can be. */
static double load(int datatype, const char *at) {
    Format format = NARROW[datatype];
    unsigned bits = size_of(datatype) == 1 ? *(uint8_t *)at : *(uint16_t *)at, one = 1 << format.fraction_bits;
    int exponent = bits >> format.fraction_bits & ((1 << format.exponent_bits) - 1);
    int bias = (1 << (format.exponent_bits - 1)) - 1;
    double value = ldexp(bits % one + (exponent ? one : 0), (exponent ? exponent : 1) - bias - format.fraction_bits);
    return bits >> (format.exponent_bits + format.fraction_bits) ? -value : value;
}

static void store(int datatype, char *at, double value) {
    Format format = NARROW[datatype];
    int lowest = 2 - (1 << (format.exponent_bits - 1));
    int exponent = value && ilogb(value) > lowest ? ilogb(value) : lowest;
    unsigned bits = nearbyint(ldexp(fabs(value), format.fraction_bits - exponent));
    bits += (exponent - lowest) << format.fraction_bits;
    bits |= !!signbit(value) << (format.exponent_bits + format.fraction_bits);
    memcpy(at, &bits, size_of(datatype));
}

#define EACH_PLAIN_TYPE(DO)                                                                        \
    DO(ncclInt8, int8_t) DO(ncclUint8, uint8_t) DO(ncclInt32, int32_t) DO(ncclUint32, uint32_t)    \
    DO(ncclInt64, int64_t) DO(ncclUint64, uint64_t) DO(ncclFloat32, float) DO(ncclFloat64, double)
#define APPLY(a, b) (op == ncclProd ? a * b : op == ncclMax ? (a > b ? a : b) : op == ncclMin ? (a < b ? a : b) : a + b)

void combine(int datatype, int op, char *total, const char *term, size_t count) {
#define COMBINE(code, Type)                                                                                    \
    case code:                                                                                                 \
        for (size_t i = 0; i < count; i++) ((Type *)total)[i] = APPLY(((Type *)total)[i], ((Type *)term)[i]); \
        return;
    switch (datatype) { EACH_PLAIN_TYPE(COMBINE) }
    for (size_t at = 0; at < count * size_of(datatype); at += size_of(datatype)) {
        double a = load(datatype, total + at), b = load(datatype, term + at);
        store(datatype, total + at, APPLY(a, b));
    }
}

void divide(int datatype, char *total, size_t count, int ranks) {
#define DIVIDE(code, Type)                                              \
    case code:                                                          \
        for (size_t i = 0; i < count; i++) ((Type *)total)[i] /= ranks; \
        return;
    switch (datatype) { EACH_PLAIN_TYPE(DIVIDE) }
    for (size_t at = 0; at < count * size_of(datatype); at += size_of(datatype))
        store(datatype, total + at, load(datatype, total + at) / ranks);
}
