/* The outboxes, through which a large group of ranks passes data between ordinary arrays.
 *
 * Each rank has an outbox of two halves. Before a turn of the tree it fills one, and after the turn any
 * rank may read that one. So data that many ranks need is written once. No rank can still be reading a half
 * when it is filled again, because another turn lies between. */
#pragma once
#include "shm_group.h"

enum { TO_READ, TO_FILL };
enum { PIECE_BYTES = 128 << 10, MIN_CELL_BYTES = 8 << 10 };

static inline char *outbox_of(const ShmGroup *group, size_t rank, size_t half) {
    size_t stagger = rank * 9 * LINE % PAGE; /* which keeps the terms of one sum in different cache sets */
    size_t offset = group->outbox_offset + stagger + (group->turn + half) % 2 * group->outbox_half_bytes;
    return (char *)head_of(group, rank) + offset;
}

/* Returns the size of each of an outbox's `cells`: the wanted one, within what is worth a copy and what fits. */
static inline size_t cell_bytes(const ShmGroup *group, size_t wanted, size_t cells) {
    return smaller(larger(wanted, MIN_CELL_BYTES), group->outbox_half_bytes / cells) / LINE * LINE;
}

static inline CopyChoice choose_mode(ShmGroup *group, const ShmCall *call) {
    int is_in_place = runs_in_place(call);
    return choose_copy_mode(group->trials[collective_of(call)][0][is_in_place], moved_bytes(group, call), 1);
}
