/* The ranks of one host, and the window of shared memory through which they communicate.
 *
 * The ranks work in turns, and none leaves a turn before all have entered it. A call's first turn also
 * compares the ranks' calls. A few ranks signal in pairs (pairwise.h), and more through a tree (tree.c).
 * Eight ranks have both, and use the tree for the later turns of a large reduction. */
#pragma once
#include <stdatomic.h>

#include "copy_mode.h"

enum { MAX_PAIRWISE_RANKS = 8, LANES = 2 };
enum { MIN_TREE_RANKS = 8, MAX_FAN_IN = 8, MAX_TREE_LEVELS = 16, RING_SIZES = 8 };
enum { PAGE = 4096 };
enum { SPACING = 2 * LINE }; /* between words that different ranks write, as prefetchers fetch lines in pairs */

/* EMPTY opens an allocation, and a rank with bad arguments calls REJECTED. Both only compare the calls. */
#define COLLECTIVES \
    BARRIER, ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, ALLTOALLV, EMPTY, REJECTED
enum { COLLECTIVES, COLLECTIVE_COUNT };
/* A call's 31-bit `code` packs its collective, dtype, op and root, from the lowest bits up. */
enum { DTYPE_SHIFT = 5, OP_SHIFT = 11, ROOT_SHIFT = 15 };
_Static_assert(COLLECTIVE_COUNT <= 1 << DTYPE_SHIFT, "a call's code needs more bits for the collective");
typedef struct {
    uint64_t code, bytes;
} Signature;

/* One rank's arguments. In place, the smaller of `in` and `out` is the rank's own chunk of the larger.
 * A broadcast uses only `out`, and a reduce uses it only on the root. */
typedef struct {
    size_t code;
    const char *in;
    char *out;
    size_t bytes, divisor; /* `bytes` is the size of the larger array, or 0 in an alltoallv */
    size_t chunk;          /* 0 for equal chunks. Otherwise each has this size, until they end at `bytes` */
    /* In an alltoallv: the offset of each rank's chunk in the array, and then the array's size. */
    const size_t *in_starts, *out_starts;
    uint64_t checksum; /* the ranks' add up to 0 only if each expects what the others send: see comm/counts.py */
} ShmCall;

/* The start of a message. A short one follows in the same cache line. */
typedef struct {
    _Atomic uint32_t turn;
    uint32_t code;
    uint64_t bytes;
} Header;

/* What a rank tells the others in the first turn of an alltoallv. `longest` is the size of its longest chunk. */
typedef struct {
    uint64_t checksum, longest;
} Preface;

/* Where an array lies in the memory that `Communicator.empty` shared. `id` is 0 for an ordinary array. */
typedef struct {
    uint64_t id, offset;
} Location;

/* The start of each rank's part of the window. */
enum { FAILURE_BYTES = 1024 };
typedef struct {
    char failure[FAILURE_BYTES]; /* for comm/host/window.py, which sets the window's first word on a failure */
    _Alignas(SPACING) _Atomic uint32_t sleeps_for;                 /* 1 + the peer whose post it sleeps for */
    _Alignas(SPACING) _Atomic uint32_t progress, sleepers;         /* in the tree, and who sleeps until it changes */
    _Alignas(SPACING) _Atomic uint32_t arrivals, sleepers_at_root; /* of the tree's node that this rank holds */
    _Alignas(SPACING) Location in, out;                            /* of a call on shared arrays */
    uint64_t checksum;
    size_t starts[]; /* its `in_starts`, and then its `out_starts` */
} PartHead;

/* A node on the way from this rank to the tree's root. */
typedef struct {
    PartHead *holder;
    Header *message, *children[MAX_FAN_IN];
    size_t child_count;
} TreeNode;

/* The ranks divided into rings, each of which adds its members' terms into one set of sums. */
typedef struct {
    size_t count, own, position, smallest; /* `position` is this rank's in its own ring */
    size_t *members, *starts;              /* ring r is members[starts[r]] up to members[starts[r + 1]] */
} Rings;

typedef struct {
    const WaitPolicy *wait_policy;
    char *window;
    size_t part_bytes, rank, size;
    Signature *signatures; /* every rank's, after a disagreement */
    const char **terms;    /* room for one pointer per rank */
    int instruction_set;
    /* In pairs: */
    size_t capacity; /* of a buffer, for a message that starts at its second cache line */
    uint32_t turns[LANES];
    size_t awaited_lane; /* LANES while this rank waits in the tree */
    Header *buffers[2 * LANES][MAX_PAIRWISE_RANKS];
    Header **owned[LANES], **awaited[LANES]; /* this rank's buffers and its peers', indexed by peer */
    /* In a tree: */
    uint32_t turn;
    size_t level_count, message_offset, outbox_offset, outbox_half_bytes;
    TreeNode path[MAX_TREE_LEVELS];
    Rings rings[RING_SIZES]; /* of at most 1, 2, 4... ranks. The last have all the ranks of a cache */
    CopyTrial trials[COLLECTIVE_COUNT][2][2][SIZE_CLASSES]; /* by whether shared, and whether in place */
} ShmGroup;

/* shm_group.c. A window is zeroed memory with a part for each rank, which should touch it first.
 * comm/host/topology.py makes `parents` and `caches`, which are the same on all ranks. */
enum { TREE_MESSAGE_BYTES = 16 << 10 };
size_t window_part_bytes(size_t ranks);
size_t shm_group_bytes(size_t ranks);
int init_shm_group(ShmGroup *zeroed, const WaitPolicy *wait_policy, char *window, size_t part_bytes,
                   size_t rank, size_t size, Signature *signatures, const long *parents, const size_t *caches);
int find_late_ranks(const ShmGroup *group, char *is_late);
void wake_sleepers(_Atomic uint32_t *word);
int wait_in_tree(ShmGroup *group, _Atomic uint32_t *word, uint32_t wanted, _Atomic uint32_t *sleepers);

/* collectives.c */
int shm_collective(ShmGroup *group, size_t code, const char *in, char *out, size_t bytes, size_t divisor,
                   size_t chunk);
int shm_alltoallv(ShmGroup *group, size_t code, const char *in, const size_t *in_starts, char *out,
                  const size_t *out_starts, uint64_t checksum);
int run_call(ShmGroup *group, const ShmCall *call);
int compare_calls(ShmGroup *group, Signature own);

/* Each of these runs a whole call, and is in the file of the same name. */
int run_pairwise(ShmGroup *group, const ShmCall *call);
int run_pairwise_alltoallv(ShmGroup *group, const ShmCall *call);
int run_outbox_copies(ShmGroup *group, const ShmCall *call);
int run_outbox_reduction(ShmGroup *group, const ShmCall *call);
int run_shared_arrays(ShmGroup *group, const ShmCall *call, Location in, Location out);
enum { NEEDS_WINDOW = 1 }; /* the last returns this, with no array changed, if it cannot run the call */
#define HAS_SHARED_ARRAY (1u << 31) /* it sets this bit in the signature's code */

/* tree.c */
int tree_barrier(ShmGroup *group);
int compare_calls_in_tree(ShmGroup *group, Signature own);
int fits_in_tree(const ShmCall *call);
int reduce_in_tree(ShmGroup *group, const ShmCall *call);
void report_step(ShmGroup *group, size_t step);
int wait_for_step(ShmGroup *group, size_t peer, size_t step);

/* locations.c */
int add_shared_memory(uint64_t id, const char *start, size_t bytes);
int remove_shared_memory(const char *start);
Location locate(const char *array);
extern _Atomic size_t shared_memory_count;

#define EACH_PEER(peer, group)                                                     \
    for (size_t peer = (group)->rank + 1 == (group)->size ? 0 : (group)->rank + 1; \
         peer != (group)->rank; peer = peer + 1 == (group)->size ? 0 : peer + 1)

static inline int is_pairwise(const ShmGroup *group) { return group->size <= MAX_PAIRWISE_RANKS; }

static inline PartHead *head_of(const ShmGroup *group, size_t rank) {
    return (PartHead *)(group->window + rank * group->part_bytes);
}

static inline int has_failed(const ShmGroup *group) {
    return atomic_load_explicit((_Atomic uint32_t *)group->window, memory_order_relaxed) &&
           group->wait_policy->should_abort(group->wait_policy->context, group->rank, 0);
}

static inline size_t collective_of(const ShmCall *call) { return call->code % (1 << DTYPE_SHIFT); }
static inline size_t dtype_of(const ShmCall *call) { return call->code % (1 << OP_SHIFT) >> DTYPE_SHIFT; }
static inline size_t op_of(const ShmCall *call) { return call->code % (1 << ROOT_SHIFT) >> OP_SHIFT; }
static inline size_t root_of(const ShmCall *call) { return call->code >> ROOT_SHIFT; }
static inline Signature signature_of(const ShmCall *call) { return (Signature){call->code, call->bytes}; }

/* A broadcast has only one array, so it does not count as in place. */
static inline int runs_in_place(const ShmCall *call) { return collective_of(call) != BROADCAST && call->in == call->out; }

static inline int is_reduction(size_t collective) {
    return collective >= ALLREDUCE && collective <= REDUCE_SCATTER;
}

static inline Kernel kernel_of(const ShmGroup *group, const ShmCall *call) {
    return kernel_for(group->instruction_set, dtype_of(call), op_of(call));
}

/* Returns the size of a rank's chunk. A call that has none is divided in whole cache lines. */
static inline size_t chunk_of(const ShmGroup *group, const ShmCall *call) {
    size_t collective = collective_of(call), ranks = group->size;
    if (call->chunk) return call->chunk;
    if (collective == REDUCE_SCATTER || collective == ALLGATHER || collective == ALLTOALL) return call->bytes / ranks;
    return (call->bytes + ranks * LINE - 1) / (ranks * LINE) * LINE;
}

typedef struct {
    size_t start, bytes;
} Span;

/* Returns up to `most` bytes of a span, from `at` bytes into it. Beyond its end, the result is empty. */
static inline Span part_of(Span whole, size_t at, size_t most) {
    at = smaller(at, whole.bytes);
    return (Span){whole.start + at, smaller(most, whole.bytes - at)};
}

/* Returns a rank's chunk of the call's larger array. `starts` is NULL except in an alltoallv. */
static inline Span chunk_span(const ShmCall *call, const size_t *starts, size_t chunk, size_t rank) {
    if (starts) return (Span){starts[rank], starts[rank + 1] - starts[rank]};
    return part_of((Span){0, call->bytes}, rank * chunk, chunk);
}

static inline void add_preface(Preface *all, const Preface *one) {
    all->checksum += one->checksum, all->longest = larger(all->longest, one->longest);
}

/* Returns the bytes that a call moves, by which its copy mode is chosen and timed. */
static inline size_t moved_bytes(const ShmGroup *group, const ShmCall *call) {
    return call->in_starts ? (call->in_starts[group->size] + call->out_starts[group->size]) / 2 : call->bytes;
}
