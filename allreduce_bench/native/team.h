/* The ranks of one host, and the window of shared memory through which they talk.
 *
 * Every pair of ranks has two buffers in each of two lanes, and each rank of the pair holds one. A
 * turn in a lane swaps them: a rank writes into those that it holds and posts them, and once it has
 * waited for its peers' posts, it holds those instead. So a cache line is written by the core that
 * has just read it, nothing needs a barrier, and one lane's work hides the other's wait. */
#pragma once
#include <stdatomic.h>

#include "copying.h"

enum { LANES = 2 };

/* `what` is a collective, a dtype, an op and a root, packed as comm/calls.py packs them. */
enum { BARRIER, ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, REFUSAL };
enum { DTYPE_SHIFT = 3, OP_SHIFT = 8, ROOT_SHIFT = 11 };
enum { COLLECTIVE_MASK = 7, DTYPE_MASK = 31, OP_MASK = 7 };
typedef struct {
    uint64_t what, bytes;
} Signature;

/* The start of a buffer. A short message follows in the same cache line. */
typedef struct {
    _Atomic uint32_t turn;
    uint32_t what;
    uint64_t bytes;
} Header;

static inline int reduces(size_t collective) {
    return collective >= ALLREDUCE && collective <= REDUCE_SCATTER;
}

typedef struct {
    const Patience *patience;
    char *window;
    size_t part_bytes, rank, size;
    Signature *signatures; /* every rank's, after a disagreement */
    size_t capacity;       /* of a buffer, for a message that starts at its second cache line */
    int instruction_set;
    uint32_t turns[LANES];
    size_t awaited_lane;
    Header **held[LANES], **lent[LANES]; /* by peer */
    const char **terms;                  /* room for one pointer a rank */
    Trial trials[REFUSAL + 1][2][SIZE_CLASSES], resident_trials[SIZE_CLASSES];
} Team;

/* team.c. A window is zeroed memory with a part for each rank, which should touch it first. A part
 * begins with NOTE_BYTES that are comm/window.py's, and the window's first word is set on a failure. */
enum { NOTE_BYTES = 1024 };
size_t window_part_bytes(size_t ranks);
size_t team_bytes(size_t ranks);
int init_team(Team *zeroed, const Patience *patience, char *window, size_t part_bytes, size_t rank,
              size_t size, Signature *signatures);
int has_posted(const Team *team, size_t peer);
void wake(Header *posted);
int wait_for_post(Team *team, size_t lane, size_t peer);

/* collectives.c, for two ranks or more. `bytes` is the larger of `in` and `out`. In place, the smaller
 * is the rank's own chunk of the larger. A broadcast has only `out`, and a reduce only on the root. */
int shm_collective(Team *team, size_t what, const char *in, char *out, size_t bytes, size_t divisor);
/* For buffers that every rank can see: rank r's lie `r * stride` beyond rank 0's. */
int shm_allreduce_resident(Team *team, size_t what, const char *first_in, char *first_out,
                           size_t stride, size_t bytes, size_t divisor);

#define EACH_PEER(peer, team)                                                   \
    for (size_t peer = (team)->rank + 1 == (team)->size ? 0 : (team)->rank + 1; \
         peer != (team)->rank; peer = peer + 1 == (team)->size ? 0 : peer + 1)

static inline char *part_of(const Team *team, size_t rank) { return team->window + rank * team->part_bytes; }

/* One more than the rank for whose post this rank sleeps, or 0. */
static inline _Atomic uint32_t *sleeps_for(const Team *team, size_t rank) {
    return (_Atomic uint32_t *)(part_of(team, rank) + NOTE_BYTES);
}

static inline int has_failed(const Team *team) {
    return atomic_load_explicit((_Atomic uint32_t *)team->window, memory_order_relaxed) &&
           team->patience->should_give_up(team->patience->context, team->rank, 0);
}

static inline uint32_t turn_of(const Header *buffer) {
    return atomic_load_explicit(&buffer->turn, memory_order_acquire);
}

/* There is no fence before the look for sleepers, as it would slow every turn. A wake-up can so be
 * lost within some nanoseconds, and then a sleep runs its short course. */
static inline void post(Team *team, size_t lane) {
    uint32_t turn = ++team->turns[lane];
    EACH_PEER(peer, team) atomic_store_explicit(&team->held[lane][peer]->turn, turn, memory_order_release);
    EACH_PEER(peer, team)
        if (atomic_load_explicit(sleeps_for(team, peer), memory_order_relaxed) == team->rank + 1)
            wake(team->held[lane][peer]);
}

static inline int wait_for_posts(Team *team, size_t lane) {
    EACH_PEER(peer, team)
        if (turn_of(team->lent[lane][peer]) != team->turns[lane] && wait_for_post(team, lane, peer))
            return GAVE_UP;
    Header **posted = team->held[lane];
    team->held[lane] = team->lent[lane], team->lent[lane] = posted;
    return 0;
}
