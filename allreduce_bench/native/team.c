/* The window's layout, and taking turns in it. */
#include "team.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    PAGE = 4096,
    SPACING = 2 * LINE, /* prefetchers fetch lines in pairs */
    FIRST_BUFFER = NOTE_BYTES + SPACING,
    LANE_BYTES = 128 << 10,
    MOST_LANE_BYTES = 510 << 10,
    NAP_NANOSECONDS = 25000000,
};

/* A rank's buffers stay within L2 while that leaves each worth a turn, and within 1 MiB as long as
 * that leaves each two cache lines. */
static size_t buffer_bytes(size_t ranks) {
    size_t peers = ranks > 1 ? ranks - 1 : 1, bytes = LANE_BYTES / peers;
    bytes = smaller((bytes > 2 * PAGE ? bytes : 2 * PAGE) + SPACING, MOST_LANE_BYTES / peers);
    return bytes < SPACING ? SPACING : bytes / SPACING * SPACING;
}

size_t window_part_bytes(size_t ranks) {
    return FIRST_BUFFER + LANES * (ranks - 1) * buffer_bytes(ranks);
}

static Header *buffer(const Team *team, size_t owner, size_t peer, size_t lane) {
    size_t index = lane * (team->size - 1) + peer - (peer > owner);
    return (Header *)(part_of(team, owner) + FIRST_BUFFER + index * buffer_bytes(team->size));
}

size_t team_bytes(size_t ranks) { return sizeof(Team) + (2 * LANES + 1) * ranks * sizeof(void *); }

int init_team(Team *team, const Patience *patience, char *window, size_t part_bytes, size_t rank,
              size_t size, Signature *signatures) {
    *team = (Team){patience, window, part_bytes, rank, size, signatures, buffer_bytes(size) - LINE,
                   best_instruction_set()};
    Header **pointers = (Header **)(team + 1);
    for (size_t lane = 0; lane < LANES; lane++, pointers += 2 * size) {
        team->held[lane] = pointers, team->lent[lane] = pointers + size;
        EACH_PEER(peer, team) {
            team->held[lane][peer] = buffer(team, rank, peer, lane);
            team->lent[lane][peer] = buffer(team, peer, rank, lane);
        }
    }
    team->terms = (const char **)pointers;
    return 0;
}

/* Whether the wait that this rank is in needs nothing more from the peer. */
int has_posted(const Team *team, size_t peer) {
    size_t lane = team->awaited_lane;
    return turn_of(team->lent[lane][peer]) == team->turns[lane];
}

void wake(Header *posted) { syscall(SYS_futex, &posted->turn, FUTEX_WAKE, 1, NULL, NULL, 0); }

int wait_for_post(Team *team, size_t lane, size_t peer) {
    Header *awaited = team->lent[lane][peer];
    uint32_t seen;
    team->awaited_lane = lane;
    for (Wait wait = {0}; (seen = turn_of(awaited)) != team->turns[lane];) {
        Next next = after_a_failed_poll(team->patience, &wait, peer);
        if (next == GIVE_UP) return GAVE_UP;
        if (next == SLEEP) {
            atomic_store(sleeps_for(team, team->rank), peer + 1);
            struct timespec nap = {.tv_nsec = NAP_NANOSECONDS};
            syscall(SYS_futex, &awaited->turn, FUTEX_WAIT, seen, &nap, NULL, 0);
            atomic_store(sleeps_for(team, team->rank), 0);
        }
#if defined __x86_64__
        __builtin_ia32_pause();
#elif defined __aarch64__
        __asm__ volatile("yield");
#endif
    }
    return 0;
}
