/* The calls that the timing loop makes between steps, to check each step's result. */
#include <string.h>

#include "native.h"

enum { PHASE_STEP = 389 }; /* a prime, so that every phase is reached */

int fill_periodic(char *to, size_t bytes, const char *period, size_t period_bytes) {
    for (size_t at = 0; at < bytes; at += period_bytes)
        memcpy(to + at, period, smaller(period_bytes, bytes - at));
    return 0;
}

/* Overwrites the last element and every `stride`th, from an offset that changes with each call. */
int poison_elements(char *to, size_t count, size_t itemsize, size_t stride, const char *poison, size_t *phase) {
    *phase += PHASE_STEP;
    for (size_t at = *phase % stride; at < count; at += stride)
        memcpy(to + at * itemsize, poison, itemsize);
    memcpy(to + (count - 1) * itemsize, poison, itemsize);
    return 0;
}

/* Returns the index of the first element whose bits differ by more than `tolerance`, or else `count`. */
#define FIRST_MISMATCH(Bits)                                                                    \
    static size_t first_mismatch_##Bits(const Bits *found, const Bits *wanted, size_t count,    \
                                        Bits tolerance) {                                       \
        Bits worst = 0;                                                                         \
        for (size_t i = 0; i < count; i++) { /* with no early exit, so that it is vectorised */ \
            Bits distance = found[i] - wanted[i] + tolerance;                                   \
            worst = distance > worst ? distance : worst;                                        \
        }                                                                                       \
        if (worst <= 2 * tolerance) return count;                                               \
        size_t i = 0;                                                                           \
        while (i + 1 < count && (Bits)(found[i] - wanted[i] + tolerance) <= 2 * tolerance) i++; \
        return i;                                                                               \
    }
FIRST_MISMATCH(uint8_t)
FIRST_MISMATCH(uint16_t)
FIRST_MISMATCH(uint32_t)
FIRST_MISMATCH(uint64_t)

static size_t first_mismatch(const void *found, const void *wanted, size_t count, size_t itemsize,
                             uint64_t tolerance) {
    if (memcmp(found, wanted, count * itemsize) == 0) return count;
    switch (itemsize) {
    case 1: return first_mismatch_uint8_t(found, wanted, count, tolerance);
    case 2: return first_mismatch_uint16_t(found, wanted, count, tolerance);
    case 4: return first_mismatch_uint32_t(found, wanted, count, tolerance);
    default: return first_mismatch_uint64_t(found, wanted, count, tolerance);
    }
}

/* Records the first mismatch. It returns no error, or the other ranks would wait for this one's next step. */
int compare_periodic(const char *found, size_t count, const char *period, size_t period_count,
                     size_t itemsize, uint64_t tolerance, uint64_t array_number, Mismatch *first) {
    for (size_t at = 0; at < count && !first->array_number; at += period_count) {
        size_t length = smaller(period_count, count - at);
        size_t wrong = first_mismatch(found + at * itemsize, period, length, itemsize, tolerance);
        if (wrong < length) {
            *first = (Mismatch){array_number, at + wrong, 0};
            memcpy(&first->value, found + first->element * itemsize, itemsize);
        }
    }
    return 0;
}
