/* Stand-ins for a GPU's driver, NCCL and NVML, for machines with no GPU. No time that they take
 * means anything. They move real bytes between ranks, and are strict where the real ones are.
 *
 * The made-up host is described by these variables. A list has a value for each GPU, and its last
 * value stands for the rest.
 *
 *   STAND_IN_GPUS        how many there are (8)
 *   STAND_IN_MODEL       their name
 *   STAND_IN_CAPABILITY  their compute capability, times ten (90)
 *   STAND_IN_MEMORY_MIB  each one's memory (2048)
 *   STAND_IN_NVLINKS     a list of how many NVLinks are active (18), all to switches
 *   STAND_IN_PCIE_LANES  a list (16)
 *   STAND_IN_NETWORK     the network that NCCL says it uses (IB)
 *   STAND_IN_DROP        FIRST,LAST: these calls of more than one element are left undone
 *   STAND_IN_DECLINE     if set, NCCL reports success for a registration and makes none
 */
#pragma once
#include <stdlib.h>
#include <string.h>

static inline const char *setting(const char *name, const char *otherwise) {
    return getenv(name) ? getenv(name) : otherwise;
}

static inline long listed(const char *name, const char *otherwise, int index) {
    const char *at = setting(name, otherwise);
    while (index-- > 0 && strchr(at, ',')) at = strchr(at, ',') + 1;
    return atol(at);
}

/* driver.c, for nccl.c */
typedef void (*Work)(void *argument);
int stand_in_enqueue(void *stream, Work work, void *argument); /* takes over the argument */
char *stand_in_storage(const void *on_gpu, size_t bytes);      /* NULL if that is not GPU memory */
int stand_in_current_gpu(void);                                /* the host's number for it, or -1 */
int stand_in_live_graphs(void);
/* NCCL may remember a graph's buffers until its communicator is destroyed, so freeing one is refused. */
void stand_in_hold_if_capturing(void *stream, const char *storage);
void stand_in_release_all(void);

/* reduce.c */
size_t size_of(int datatype);
void combine(int datatype, int op, char *total, const char *term, size_t count);
void divide(int datatype, char *total, size_t count, int ranks);
