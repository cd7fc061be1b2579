/* The layout of the window, and waiting for a peer. */
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "pairwise.h"

enum {
    LANE_BYTES = 128 << 10, /* so that a rank's buffers fit in L2 */
    OUTBOX_HALF_BYTES = 352 << 10,
    MESSAGE_SPACING = TREE_MESSAGE_BYTES + SPACING,
    SLEEP_NANOSECONDS = 25000000,
};

static size_t head_bytes(size_t ranks) {
    return (sizeof(PartHead) + 2 * (ranks + 1) * sizeof(size_t) + SPACING - 1) / SPACING * SPACING;
}

static size_t buffer_bytes(size_t ranks) { return LANE_BYTES / (ranks - 1) / SPACING * SPACING + SPACING; }

static size_t outbox_half_bytes(size_t ranks) { return larger(OUTBOX_HALF_BYTES, (ranks + 1) * LINE); }

/* After its head, a part has the pairs' buffers, two of the tree's messages, and an outbox. */
static size_t message_offset(size_t ranks) {
    int has_buffers = ranks > 1 && ranks <= MAX_PAIRWISE_RANKS;
    return head_bytes(ranks) + (has_buffers ? LANES * (ranks - 1) * buffer_bytes(ranks) : 0);
}

size_t window_part_bytes(size_t ranks) {
    size_t for_tree = 2 * MESSAGE_SPACING + PAGE + 2 * outbox_half_bytes(ranks);
    return message_offset(ranks) + (ranks < MIN_TREE_RANKS ? 0 : for_tree);
}

/* The struct is followed by `terms`, and by the members and starts of the rings of each size. */
size_t shm_group_bytes(size_t ranks) {
    return sizeof(ShmGroup) + (ranks + RING_SIZES * (2 * ranks + 1)) * sizeof(size_t);
}

/* Returns the buffer in `owner`'s part that it shares with `peer` in this lane. */
static Header *buffer_of(const ShmGroup *group, size_t owner, size_t peer, size_t lane) {
    size_t index = lane * (group->size - 1) + peer - (peer > owner);
    return (Header *)((char *)head_of(group, owner) + head_bytes(group->size) + index * buffer_bytes(group->size));
}

static void find_buffers(ShmGroup *group) {
    group->capacity = buffer_bytes(group->size) - LINE;
    for (size_t lane = 0; lane < LANES; lane++) {
        group->owned[lane] = group->buffers[2 * lane], group->awaited[lane] = group->buffers[2 * lane + 1];
        EACH_PEER(peer, group) {
            group->owned[lane][peer] = buffer_of(group, group->rank, peer, lane);
            group->awaited[lane][peer] = buffer_of(group, peer, group->rank, lane);
        }
    }
}

/* Rank r is the tree's leaf number r. The inner node that it holds, if any, is number `size + r`. */
static Header *message_of_node(const ShmGroup *group, size_t node) {
    char *part = (char *)head_of(group, node % group->size);
    return (Header *)(part + group->message_offset + node / group->size * MESSAGE_SPACING);
}

static void find_path_to_root(ShmGroup *group, const long *parents) {
    for (long number = parents[group->rank]; number >= 0; number = parents[number]) {
        TreeNode *node = group->path + group->level_count++;
        *node = (TreeNode){head_of(group, number - group->size), message_of_node(group, number)};
        for (size_t child = 0; child < 2 * group->size; child++)
            if (parents[child] == number) node->children[node->child_count++] = message_of_node(group, child);
    }
}

/* Divides the ranks of each cache evenly into rings of at most `most`. `caches` numbers them from 0. */
static Rings make_rings(const ShmGroup *group, const size_t *caches, size_t most, size_t *memory) {
    Rings rings = {.smallest = group->size, .members = memory, .starts = memory + group->size};
    for (size_t cache = 0, placed = 0; placed < group->size; cache++) {
        size_t first = placed;
        for (size_t rank = 0; rank < group->size; rank++)
            if (caches[rank] == cache) rings.members[placed++] = rank;
        size_t ranks = placed - first, count = (ranks + most - 1) / most;
        for (size_t ring = 1; ring <= count; ring++) rings.starts[++rings.count] = first + ranks * ring / count;
        rings.smallest = smaller(rings.smallest, ranks / count);
    }
    while (rings.members[rings.position] != group->rank) rings.position++;
    while (rings.starts[rings.own + 1] <= rings.position) rings.own++;
    rings.position -= rings.starts[rings.own];
    return rings;
}

int init_shm_group(ShmGroup *group, const WaitPolicy *wait_policy, char *window, size_t part_bytes,
                   size_t rank, size_t size, Signature *signatures, const long *parents, const size_t *caches) {
    *group = (ShmGroup){wait_policy, window, part_bytes, rank, size, signatures, (const char **)(group + 1),
                        best_instruction_set()};
    if (is_pairwise(group)) find_buffers(group);
    else group->awaited_lane = LANES;
    if (size < MIN_TREE_RANKS) return 0;
    group->outbox_half_bytes = outbox_half_bytes(size);
    group->message_offset = message_offset(size);
    group->outbox_offset = group->message_offset + 2 * MESSAGE_SPACING;
    find_path_to_root(group, parents);
    size_t *memory = (size_t *)(group->terms + size);
    for (size_t index = 0; index < RING_SIZES; index++, memory += 2 * size + 1)
        group->rings[index] = make_rings(group, caches, index + 1 < RING_SIZES ? 1u << index : size, memory);
    return 0;
}

/* Marks the ranks that hold up the current wait. In a tree, those are the ones that are furthest
 * behind, because any other may itself be waiting for one of them. */
int find_late_ranks(const ShmGroup *group, char *is_late) {
    memset(is_late, 0, group->size);
    size_t lane = group->awaited_lane;
    if (lane < LANES) {
        EACH_PEER(peer, group) is_late[peer] = posted_turn(group->awaited[lane][peer]) != group->turns[lane];
        return 0;
    }
    int32_t furthest = 1;
    EACH_PEER(peer, group) {
        int32_t behind = head_of(group, group->rank)->progress - head_of(group, peer)->progress;
        if (behind > furthest) furthest = behind, memset(is_late, 0, group->size);
        is_late[peer] = behind == furthest;
    }
    return 0;
}

void wake_sleepers(_Atomic uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

/* Waits until a counter has reached `wanted`. While this rank sleeps, `sleep_mark` is added to `sleepers`. */
static int wait_for_word(ShmGroup *group, _Atomic uint32_t *word, uint32_t wanted, _Atomic uint32_t *sleepers,
                         uint32_t sleep_mark) {
    uint32_t seen;
    for (WaitState wait = {0}; (int32_t)((seen = atomic_load_explicit(word, memory_order_acquire)) - wanted) < 0;) {
        WaitAction action = next_wait_action(group->wait_policy, &wait, group->rank);
        if (action == ABORT) return ABORTED;
        if (action == SLEEP) {
            atomic_fetch_add(sleepers, sleep_mark);
            struct timespec timeout = {.tv_nsec = SLEEP_NANOSECONDS};
            syscall(SYS_futex, word, FUTEX_WAIT, seen, &timeout, NULL, 0);
            atomic_fetch_sub(sleepers, sleep_mark);
        }
#if defined __x86_64__
        __builtin_ia32_pause();
#elif defined __aarch64__
        __asm__ volatile("yield");
#endif
    }
    return 0;
}

int wait_for_post(ShmGroup *group, size_t lane, size_t peer) {
    group->awaited_lane = lane;
    _Atomic uint32_t *sleepers = &head_of(group, group->rank)->sleeps_for;
    return wait_for_word(group, &group->awaited[lane][peer]->turn, group->turns[lane], sleepers, peer + 1);
}

int wait_in_tree(ShmGroup *group, _Atomic uint32_t *word, uint32_t wanted, _Atomic uint32_t *sleepers) {
    group->awaited_lane = LANES;
    return wait_for_word(group, word, wanted, sleepers, 1);
}
