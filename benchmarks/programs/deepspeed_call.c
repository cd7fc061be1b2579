/* DeepSpeed's two in-place kernels as a call in a plan, split between them as its own entry point
 * does. Their types, and those limits, are in its csrc/cpu/comm/shm.cpp. */
#include <stddef.h>

typedef void (*Kernel)(char *data, signed char scalar_type, size_t bytes, size_t count);
enum { TORCH_FLOAT32 = 6, LEAST_DISTRIBUTED_BYTES = 1 << 20, MOST_BYTES = 32 << 20 };

int allreduce_float32(Kernel symmetric, Kernel distributed, char *data, size_t bytes) {
    for (size_t at = 0; at < bytes; at += MOST_BYTES) {
        size_t part = bytes - at < MOST_BYTES ? bytes - at : MOST_BYTES;
        (part < LEAST_DISTRIBUTED_BYTES ? symmetric : distributed)(data + at, TORCH_FLOAT32, part, part / 4);
    }
    return 0;
}
