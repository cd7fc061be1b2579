/* The layout of the window, and waiting for a peer's post. */
#include "shm_group.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    PAGE = 4096,
    SPACING = 2 * LINE, /* prefetchers fetch lines in pairs */
    FIRST_BUFFER = FAILURE_BYTES + SPACING,
    LANE_BYTES = 128 << 10,
    MAX_LANE_BYTES = 510 << 10,
    SLEEP_NANOSECONDS = 25000000,
};

/* Returns the size of one buffer. A rank's buffers fit in L2, unless each would then be too small to be
 * worth a turn. They fit in 1 MiB, unless each would then be under two cache lines. */
static size_t buffer_bytes(size_t ranks) {
    size_t peers = ranks > 1 ? ranks - 1 : 1, bytes = LANE_BYTES / peers;
    bytes = smaller((bytes > 2 * PAGE ? bytes : 2 * PAGE) + SPACING, MAX_LANE_BYTES / peers);
    return bytes < SPACING ? SPACING : bytes / SPACING * SPACING;
}

size_t window_part_bytes(size_t ranks) {
    return FIRST_BUFFER + LANES * (ranks - 1) * buffer_bytes(ranks);
}

/* Returns the buffer in `owner`'s part that it shares with `peer` in this lane. */
static Header *buffer_of(const ShmGroup *group, size_t owner, size_t peer, size_t lane) {
    size_t index = lane * (group->size - 1) + peer - (peer > owner);
    char *part = group->window + owner * group->part_bytes;
    return (Header *)(part + FIRST_BUFFER + index * buffer_bytes(group->size));
}

size_t shm_group_bytes(size_t ranks) { return sizeof(ShmGroup) + (2 * LANES + 1) * ranks * sizeof(void *); }

int init_shm_group(ShmGroup *group, const WaitPolicy *wait_policy, char *window, size_t part_bytes,
                   size_t rank, size_t size, Signature *signatures) {
    *group = (ShmGroup){wait_policy, window, part_bytes, rank, size, signatures, buffer_bytes(size) - LINE,
                        best_instruction_set()};
    Header **pointers = (Header **)(group + 1);
    for (size_t lane = 0; lane < LANES; lane++, pointers += 2 * size) {
        group->owned[lane] = pointers, group->awaited[lane] = pointers + size;
        EACH_PEER(peer, group) {
            group->owned[lane][peer] = buffer_of(group, rank, peer, lane);
            group->awaited[lane][peer] = buffer_of(group, peer, rank, lane);
        }
    }
    group->terms = (const char **)pointers;
    return 0;
}

int is_waiting_for(const ShmGroup *group, size_t peer) {
    size_t lane = group->awaited_lane;
    return peer != group->rank && posted_turn(group->awaited[lane][peer]) != group->turns[lane];
}

void wake_waiter(Header *posted) { syscall(SYS_futex, &posted->turn, FUTEX_WAKE, 1, NULL, NULL, 0); }

int wait_for_post(ShmGroup *group, size_t lane, size_t peer) {
    Header *header = group->awaited[lane][peer];
    uint32_t seen;
    group->awaited_lane = lane;
    for (WaitState wait = {0}; (seen = posted_turn(header)) != group->turns[lane];) {
        WaitAction action = next_wait_action(group->wait_policy, &wait, peer);
        if (action == ABORT) return ABORTED;
        if (action == SLEEP) {
            atomic_store(sleep_flag(group, group->rank), peer + 1);
            struct timespec timeout = {.tv_nsec = SLEEP_NANOSECONDS};
            syscall(SYS_futex, &header->turn, FUTEX_WAIT, seen, &timeout, NULL, 0);
            atomic_store(sleep_flag(group, group->rank), 0);
        }
#if defined __x86_64__
        __builtin_ia32_pause();
#elif defined __aarch64__
        __asm__ volatile("yield");
#endif
    }
    return 0;
}
