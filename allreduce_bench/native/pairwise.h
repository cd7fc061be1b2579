/* In a small group, each rank signals every other to take a turn.
 *
 * Every pair of ranks has two buffers in each of two lanes, and each rank of the pair owns one. A turn
 * in a lane swaps them: a rank writes into the buffers that it owns and posts them, and once it has
 * waited for its peers' posts, it owns their buffers instead. So a cache line is written by the core that
 * has just read it, nothing needs a barrier, and the work in one lane hides the wait in the other. */
#pragma once
#include "shm_group.h"

int wait_for_post(ShmGroup *group, size_t lane, size_t peer);
int allreduce_in_cache_line(ShmGroup *group, const ShmCall *call);

static inline uint32_t posted_turn(const Header *buffer) {
    return atomic_load_explicit(&buffer->turn, memory_order_acquire);
}

/* Hands this rank's buffers to its peers, and wakes those that sleep. A fence between the two would slow
 * every turn. Without it a wake-up can be lost within a few nanoseconds, and then a short sleep times out. */
static inline void post(ShmGroup *group, size_t lane) {
    uint32_t turn = ++group->turns[lane];
    EACH_PEER(peer, group) atomic_store_explicit(&group->owned[lane][peer]->turn, turn, memory_order_release);
    EACH_PEER(peer, group)
        if (atomic_load_explicit(&head_of(group, peer)->sleeps_for, memory_order_relaxed) == group->rank + 1)
            wake_sleepers(&group->owned[lane][peer]->turn);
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

/* Begins a call's first turn. Work that does not need the peers' messages is free until the turn ends. */
static inline void post_call(ShmGroup *group, Signature own) {
    EACH_PEER(peer, group) {
        Header *header = group->owned[0][peer];
        header->code = own.code, header->bytes = own.bytes;
    }
    post(group, 0);
}

/* Ends the first turn. Every rank sees every signature, so all of them find a disagreement here, before
 * any has written to an array. */
static inline int compare_posted_calls(ShmGroup *group, Signature own) {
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
