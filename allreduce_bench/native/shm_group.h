/* The ranks of one host, and the window of shared memory through which they communicate.
 *
 * Every pair of ranks has two buffers in each of two lanes, and each rank of the pair owns one. A turn
 * in a lane swaps them: a rank writes into the buffers that it owns and posts them, and once it has
 * waited for its peers' posts, it owns their buffers instead. So a cache line is written by the core that
 * has just read it, nothing needs a barrier, and the work in one lane hides the wait in the other. */
#pragma once
#include <stdatomic.h>

#include "copy_mode.h"

enum { LANES = 2 };

/* A rank with bad arguments calls REJECTED, which only takes part in comparing the ranks' calls. */
#define COLLECTIVES BARRIER, ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, ALLTOALLV, REJECTED
enum { COLLECTIVES, COLLECTIVE_COUNT };
/* A call's 32-bit `code` packs its collective, dtype, op and root, from the lowest bits up. */
enum { DTYPE_SHIFT = 5, OP_SHIFT = 11, ROOT_SHIFT = 15 };
_Static_assert(COLLECTIVE_COUNT <= 1 << DTYPE_SHIFT, "a call's code needs more bits for the collective");
typedef struct {
    uint64_t code, bytes;
} Signature;

/* The start of a buffer. A short message follows in the same cache line. */
typedef struct {
    _Atomic uint32_t turn;
    uint32_t code;
    uint64_t bytes;
} Header;

static inline int is_reduction(size_t collective) {
    return collective >= ALLREDUCE && collective <= REDUCE_SCATTER;
}

typedef struct {
    const WaitPolicy *wait_policy;
    char *window;
    size_t part_bytes, rank, size;
    Signature *signatures; /* every rank's, after a disagreement */
    size_t capacity;       /* of a buffer, for a message that starts at its second cache line */
    int instruction_set;
    uint32_t turns[LANES];
    size_t awaited_lane;
    Header **owned[LANES], **awaited[LANES]; /* this rank's buffers and its peers', indexed by peer */
    const char **terms;                      /* room for one pointer per rank */
    CopyTrial trials[COLLECTIVE_COUNT][2][SIZE_CLASSES], resident_trials[SIZE_CLASSES];
} ShmGroup;

/* shm_group.c. A window is zeroed memory with a part for each rank, which should touch it first. Each part
 * starts with FAILURE_BYTES for comm/host/window.py, which sets the window's first word on a failure. */
enum { FAILURE_BYTES = 1024 };
size_t window_part_bytes(size_t ranks);
size_t shm_group_bytes(size_t ranks);
int init_shm_group(ShmGroup *zeroed, const WaitPolicy *wait_policy, char *window, size_t part_bytes,
                   size_t rank, size_t size, Signature *signatures);
int is_waiting_for(const ShmGroup *group, size_t peer);
void wake_waiter(Header *posted);
int wait_for_post(ShmGroup *group, size_t lane, size_t peer);

/* collectives.c */
int shm_collective(ShmGroup *group, size_t code, const char *in, char *out, size_t bytes, size_t divisor);
int shm_allreduce_resident(ShmGroup *group, size_t code, const char *first_in, char *first_out,
                           size_t stride, size_t bytes, size_t divisor);

/* alltoallv.c */
int shm_alltoallv(ShmGroup *group, size_t code, const char *in, const size_t *in_starts, char *out,
                  const size_t *out_starts, uint64_t checksum);

#define EACH_PEER(peer, group)                                                     \
    for (size_t peer = (group)->rank + 1 == (group)->size ? 0 : (group)->rank + 1; \
         peer != (group)->rank; peer = peer + 1 == (group)->size ? 0 : peer + 1)

/* Returns the word that holds 1 + the peer for whose post `rank` is sleeping, or 0 if it is awake. */
static inline _Atomic uint32_t *sleep_flag(const ShmGroup *group, size_t rank) {
    return (_Atomic uint32_t *)(group->window + rank * group->part_bytes + FAILURE_BYTES);
}

static inline int has_failed(const ShmGroup *group) {
    return atomic_load_explicit((_Atomic uint32_t *)group->window, memory_order_relaxed) &&
           group->wait_policy->should_abort(group->wait_policy->context, group->rank, 0);
}

static inline uint32_t posted_turn(const Header *buffer) {
    return atomic_load_explicit(&buffer->turn, memory_order_acquire);
}

/* Hands this rank's buffers to its peers, and wakes those that sleep. A fence between the two would slow
 * every turn. Without it a wake-up can be lost within a few nanoseconds, and then a short sleep times out. */
static inline void post(ShmGroup *group, size_t lane) {
    uint32_t turn = ++group->turns[lane];
    EACH_PEER(peer, group) atomic_store_explicit(&group->owned[lane][peer]->turn, turn, memory_order_release);
    EACH_PEER(peer, group)
        if (atomic_load_explicit(sleep_flag(group, peer), memory_order_relaxed) == group->rank + 1)
            wake_waiter(group->owned[lane][peer]);
}

/* Waits until every peer has posted, and takes ownership of their buffers. */
static inline int wait_for_posts(ShmGroup *group, size_t lane) {
    EACH_PEER(peer, group)
        if (posted_turn(group->awaited[lane][peer]) != group->turns[lane] && wait_for_post(group, lane, peer))
            return ABORTED;
    Header **posted = group->owned[lane];
    group->owned[lane] = group->awaited[lane], group->awaited[lane] = posted;
    return 0;
}

/* Takes a call's first turn. Every rank sees every signature, so all of them find a disagreement here,
 * before any has written to an array. */
static inline int compare_calls(ShmGroup *group, Signature own) {
    EACH_PEER(peer, group) {
        Header *header = group->owned[0][peer];
        header->code = own.code, header->bytes = own.bytes;
    }
    post(group, 0);
    if (wait_for_posts(group, 0)) return ABORTED;
    int agrees = 1;
    EACH_PEER(peer, group)
        agrees &= group->owned[0][peer]->code == own.code && group->owned[0][peer]->bytes == own.bytes;
    if (agrees) return 0;
    EACH_PEER(peer, group)
        group->signatures[peer] = (Signature){group->owned[0][peer]->code, group->owned[0][peer]->bytes};
    group->signatures[group->rank] = own;
    return DISAGREED;
}
