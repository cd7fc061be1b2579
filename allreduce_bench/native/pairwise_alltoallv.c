/* The all-to-all in which each pair has its own count, among a few ranks, on ordinary arrays. */
#include "pairwise.h"

/* In a call's first turn, the preface follows the header. A message that fits beside them shares their cache line. */
enum { SHORT_START = sizeof(Header) + sizeof(Preface), FIRST_PIECE = 4096 };

static char *message_of(const ShmGroup *group, size_t lane, size_t peer, size_t bytes) {
    return (char *)group->owned[lane][peer] + (bytes <= LINE - SHORT_START ? SHORT_START : LINE);
}

static size_t chunk_bytes(const size_t *starts, size_t rank) { return starts[rank + 1] - starts[rank]; }

/* The first piece is short, so that a rank can copy its own chunk while its peers send the rest. */
static size_t piece_start(const ShmGroup *group, size_t turn) {
    return turn ? smaller(group->capacity, FIRST_PIECE) + (turn - 1) * group->capacity : 0;
}

static void send_pieces(ShmGroup *group, CopyMode mode, const char *in, const size_t *starts, size_t turn) {
    size_t at = piece_start(group, turn), end = piece_start(group, turn + 1);
    EACH_PEER(peer, group) {
        size_t bytes = chunk_bytes(starts, peer);
        if (at < bytes)
            copy(mode, FROM_ARRAY, message_of(group, turn % LANES, peer, bytes), in + starts[peer] + at,
                 smaller(end, bytes) - at);
    }
}

static void receive_pieces(ShmGroup *group, CopyMode mode, char *out, const size_t *starts, size_t turn) {
    size_t at = piece_start(group, turn), end = piece_start(group, turn + 1);
    EACH_PEER(peer, group) {
        size_t bytes = chunk_bytes(starts, peer);
        if (at < bytes)
            copy(mode, TO_ARRAY, out + starts[peer] + at, message_of(group, turn % LANES, peer, bytes),
                 smaller(end, bytes) - at);
    }
}

int run_pairwise_alltoallv(ShmGroup *group, const ShmCall *call) {
    const char *in = call->in;
    char *out = call->out;
    const size_t *in_starts = call->in_starts, *out_starts = call->out_starts, me = group->rank;
    Preface all = {call->checksum, 0};
    EACH_PEER(peer, group)
        if (chunk_bytes(in_starts, peer) > all.longest) all.longest = chunk_bytes(in_starts, peer);
    EACH_PEER(peer, group) *(Preface *)(group->owned[0][peer] + 1) = all;
    CopyChoice choice = choose_copy_mode(group->trials[ALLTOALLV][0][0], moved_bytes(group, call), 1);
    send_pieces(group, choice.mode, in, in_starts, 0);
    int error = compare_calls(group, signature_of(call));
    if (error) return error;
    EACH_PEER(peer, group) add_preface(&all, (const Preface *)(group->owned[0][peer] + 1));
    if (all.checksum) return COUNTS_DIFFER;
    start_copying(&choice);
    /* Every rank takes the turns that the longest chunk needs, and spreads its own copy over them. */
    size_t first = piece_start(group, 1), later = all.longest > first ? (all.longest - first - 1) / group->capacity + 1 : 0;
    size_t turns = 1 + later, own = chunk_bytes(in_starts, me), own_piece = (own / (later ? later : 1) / LINE + 1) * LINE;
    for (size_t turn = 0; turn < turns + LANES; turn++) {
        if (turn >= LANES) {
            if (turn > LANES && wait_for_posts(group, turn % LANES)) return ABORTED;
            receive_pieces(group, choice.mode, out, out_starts, turn - LANES);
        }
        if (turn >= turns || (later && !turn)) continue;
        if (turn) send_pieces(group, choice.mode, in, in_starts, turn), post(group, turn % LANES);
        size_t at = smaller(own, (turn - !!later) * own_piece);
        copy(choice.mode, FROM_ARRAY | TO_ARRAY, out + out_starts[me] + at, in + in_starts[me] + at,
             smaller(own_piece, own - at));
    }
    finish_copying(choice, moved_bytes(group, call));
    return 0;
}
