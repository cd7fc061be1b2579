/* The collectives among a few ranks, on ordinary arrays. A Route describes each: which rank sends which
 * chunk to which, and how it is used there. Chunks travel in pieces, which alternate between the lanes. */
#include "pairwise.h"

enum {
    MAX_ONE_TURN_BYTES = 32 << 10, /* to all peers together. Up to this, one turn beats two that send less */
    MAX_PREFETCH_BYTES = 2 << 10,  /* of all peers' buffers together */
    MIN_PIECE_BYTES = 4 << 10,
};
enum { ALL_PEERS = -1, NO_PEER = -2 };

typedef struct {
    const char *in;
    char *out;
    size_t in_stride, out_stride; /* from one rank's chunk to the next's; 0 if all have the same */
    size_t chunk, bytes;          /* chunks end at `bytes`, so the last may be short */
    long to, from;                /* the peers that get a chunk of `in`, and that fill `out` */
    int keeps_own;                /* this rank's own chunk goes to `out` */
    int has_two_phases;           /* each rank completes one chunk, then sends it to its peers */
    Kernel kernel;                /* without one, a completed chunk is a copy of the root's */
    size_t root, item_shift, divisor;
    size_t piece, start;          /* a message's maximum bytes, and its offset in a buffer */
    CopyMode copy_mode;
} Route;

static int includes(long ranks, size_t rank) { return ranks == ALL_PEERS || ranks == (long)rank; }

/* Returns the length of the piece that starts `at` bytes into the chunk of `rank`. */
static size_t piece_bytes(const Route *route, size_t rank, size_t at) {
    size_t before = smaller(route->bytes, rank * (route->in_stride | route->out_stride));
    size_t length = smaller(route->chunk, route->bytes - before);
    return smaller(route->piece, length - smaller(length, at));
}

/* Returns the length of the piece for a peer, which is from this rank's own chunk in an allgather. */
static size_t sent_bytes(const ShmGroup *group, const Route *route, size_t peer, size_t at) {
    return piece_bytes(route, route->in_stride ? peer : group->rank, at);
}

static char *message_of(const ShmGroup *group, const Route *route, size_t lane, size_t peer) {
    return (char *)group->owned[lane][peer] + route->start;
}

static void send_pieces(ShmGroup *group, const Route *route, size_t lane, size_t at) {
    EACH_PEER(peer, group)
        if (includes(route->to, peer))
            copy(route->copy_mode, FROM_ARRAY, message_of(group, route, lane, peer),
                 route->in + peer * route->in_stride + at, sent_bytes(group, route, peer, at));
}

static void receive_pieces(ShmGroup *group, const Route *route, size_t lane, size_t at) {
    EACH_PEER(peer, group)
        if (includes(route->from, peer))
            copy(route->copy_mode, TO_ARRAY, route->out + peer * route->out_stride + at,
                 message_of(group, route, lane, peer), piece_bytes(route, peer, at));
}

/* Receives one piece and sends a later one, a block at a time. Each block of a buffer is then rewritten while
 * it is in the nearest cache, and reads from the peer's cache overlap with those from main memory. */
static void replace_pieces(ShmGroup *group, const Route *route, size_t lane, size_t received_at, size_t sent_at) {
    EACH_PEER(peer, group) {
        char *message = message_of(group, route, lane, peer);
        char *out = route->out + peer * route->out_stride + received_at;
        const char *in = route->in + peer * route->in_stride + sent_at;
        size_t received = includes(route->from, peer) ? piece_bytes(route, peer, received_at) : 0;
        size_t sent = includes(route->to, peer) ? sent_bytes(group, route, peer, sent_at) : 0;
        size_t both = smaller(received, sent) / BLOCK_BYTES * BLOCK_BYTES;
        for (size_t at = 0; at < both; at += BLOCK_BYTES) {
            copy(route->copy_mode, TO_ARRAY, out + at, message + at, BLOCK_BYTES);
            copy(route->copy_mode, FROM_ARRAY, message + at, in + at, BLOCK_BYTES);
        }
        copy(route->copy_mode, TO_ARRAY, out + both, message + both, received - both);
        copy(route->copy_mode, FROM_ARRAY, message + both, in + both, sent - both);
    }
}

static void copy_own_piece(ShmGroup *group, const Route *route, size_t at) {
    const char *from = route->in + group->rank * route->in_stride + at;
    char *to = route->out + group->rank * route->out_stride + at;
    if (to != from)
        copy(route->copy_mode, FROM_ARRAY | TO_ARRAY, to, from, piece_bytes(route, group->rank, at));
}

/* Reduces a piece of this rank's chunk, or takes the root's, and writes it to `out` and to any second
 * phase's messages. Terms are in rank order, so ranks that sum the same elements get the same bits. */
static void complete_own_piece(ShmGroup *group, const Route *route, size_t lane, size_t at) {
    size_t me = group->rank, length = piece_bytes(route, me, at);
    const char **terms = group->terms;
    EACH_PEER(peer, group) terms[peer] = message_of(group, route, lane, peer);
    terms[me] = route->in + me * route->in_stride + at;
    char *out = route->keeps_own ? route->out + me * route->out_stride + at : NULL;
    char *spare = (char *)terms[me ? 0 : 1];
    size_t max_block = route->copy_mode == PLAIN ? length : BLOCK_BYTES;
    for (size_t done = 0; done < length; done += max_block) {
        size_t block = smaller(max_block, length - done);
        char *result = (out && route->copy_mode != STREAMING ? out : spare) + done;
        if (route->copy_mode != PLAIN)
            prefetch_block_ahead(terms[me] + done, out && route->copy_mode == PREFETCHING ? result : NULL);
        if (route->kernel)
            route->kernel(terms, group->size, done, result, block >> route->item_shift, route->divisor);
        else
            result = (char *)terms[route->root] + done;
        if (out && result != out + done) copy(route->copy_mode, TO_ARRAY, out + done, result, block);
        if (!route->has_two_phases) continue;
        EACH_PEER(peer, group)
            if (terms[peer] + done != result) memcpy((char *)terms[peer] + done, result, block);
    }
}

/* Runs the rest of a route, once its first piece has been sent and the calls have been compared. */
static int finish_in_pieces(ShmGroup *group, const Route *route) {
    size_t span = LANES * route->piece;
    int only_copies = !route->kernel && !route->has_two_phases;
    for (size_t first = 0; first < route->chunk + span; first += span) {
        for (size_t lane = 0, at = first; lane < LANES; lane++, at += route->piece) {
            int has_earlier_piece = at >= span && at - span < route->chunk;
            int must_wait = has_earlier_piece && (at > span || route->has_two_phases);
            if (must_wait && wait_for_posts(group, lane)) return ABORTED;
            if (has_earlier_piece && (only_copies || route->has_two_phases)) {
                replace_pieces(group, route, lane, at - span, at);
            } else {
                if (has_earlier_piece && route->keeps_own) complete_own_piece(group, route, lane, at - span);
                if (at && at < route->chunk) send_pieces(group, route, lane, at);
            }
            if (at >= route->chunk) continue;
            if (at) post(group, lane);
            if (only_copies && route->keeps_own) copy_own_piece(group, route, at);
        }
        if (!route->has_two_phases) continue;
        for (size_t lane = 0, at = first; lane < LANES && at < route->chunk; lane++, at += route->piece) {
            if (at && wait_for_posts(group, lane)) return ABORTED;
            complete_own_piece(group, route, lane, at);
            post(group, lane);
        }
    }
    return 0;
}

/* Does the same for a single piece, without the loops, which would slow a short message measurably. */
static void finish_in_one_turn(ShmGroup *group, const Route *route) {
    if (route->keeps_own && route->kernel) complete_own_piece(group, route, 0, 0);
    if (route->kernel) return;
    if (route->keeps_own) copy_own_piece(group, route, 0);
    receive_pieces(group, route, 0, 0);
}

static void use_two_phases(const ShmGroup *group, const ShmCall *call, Route *route) {
    route->has_two_phases = 1;
    route->in_stride = route->out_stride = route->chunk = chunk_of(group, call);
}

static void choose_kernel(const ShmGroup *group, const ShmCall *call, Route *route) {
    route->kernel = kernel_of(group, call);
    route->item_shift = __builtin_ctz(itemsize_of(dtype_of(call)));
}

static void choose_route(const ShmGroup *group, const ShmCall *call, Route *route) {
    size_t collective = collective_of(call), size = group->size, bytes = route->bytes;
    size_t root = route->root = root_of(call);
    int is_root = group->rank == root, is_large = bytes * (size - 1) > MAX_ONE_TURN_BYTES;
    switch (collective) {
    case ALLREDUCE:
        if (is_large) use_two_phases(group, call, route);
        break;
    case REDUCE: /* between two ranks, a second phase would only add to the root's work */
        route->keeps_own = is_root, route->from = is_root ? ALL_PEERS : NO_PEER;
        if (is_large && size > 2) use_two_phases(group, call, route);
        else route->to = root;
        break;
    case BROADCAST:
        route->in = route->out, route->to = is_root ? ALL_PEERS : NO_PEER, route->keeps_own = 0;
        if (is_large && size > 2) use_two_phases(group, call, route), route->keeps_own = !is_root;
        route->from = is_root ? NO_PEER : route->has_two_phases ? ALL_PEERS : (long)root;
        break;
    case REDUCE_SCATTER: route->in_stride = route->chunk = chunk_of(group, call); break;
    case ALLGATHER: route->out_stride = route->chunk = chunk_of(group, call); break;
    case ALLTOALL: route->in_stride = route->out_stride = route->chunk = chunk_of(group, call); break;
    }
    route->start = route->chunk <= LINE - sizeof(Header) ? sizeof(Header) : LINE;
    route->piece = group->capacity;
    /* Where data flows one way, the receiver is idle until the first piece comes. */
    if ((collective == REDUCE || collective == BROADCAST) && !route->has_two_phases)
        route->piece = smaller(route->piece, (bytes / 4 / MIN_PIECE_BYTES + 1) * MIN_PIECE_BYTES);
}

/* Fetches for writing the cache lines that the next call's messages will most likely overwrite. */
static void prefetch_buffers(ShmGroup *group, const Route *route) {
    size_t length = smaller(route->start + route->chunk, MAX_PREFETCH_BYTES), fetched = 0;
    EACH_PEER(peer, group)
        for (size_t at = LINE; at < length && fetched < MAX_PREFETCH_BYTES; at += LINE, fetched += LINE)
            prefetch_for_write((char *)group->owned[0][peer] + at);
}

/* All-reduces a message that fits beside the header, such as a loss. A Route would add a fifth to its time. */
int allreduce_in_cache_line(ShmGroup *group, const ShmCall *call) {
    EACH_PEER(peer, group) memcpy(group->owned[0][peer] + 1, call->in, call->bytes);
    post_call(group, signature_of(call));
    Route route;
    choose_kernel(group, call, &route);
    int error = compare_posted_calls(group, signature_of(call));
    if (error) return error;
    EACH_PEER(peer, group) group->terms[peer] = (char *)(group->owned[0][peer] + 1);
    group->terms[group->rank] = call->in;
    route.kernel(group->terms, group->size, 0, call->out, call->bytes >> route.item_shift, call->divisor);
    return 0;
}

int run_pairwise(ShmGroup *group, const ShmCall *call) {
    size_t collective = collective_of(call), bytes = call->bytes;
    Route route = {call->in, call->out, 0, 0, bytes, bytes, ALL_PEERS, ALL_PEERS, .keeps_own = 1,
                   .divisor = call->divisor};
    choose_route(group, call, &route);
    int is_in_place = runs_in_place(call);
    CopyChoice choice = choose_copy_mode(group->trials[collective][0][is_in_place], bytes, !is_in_place);
    route.copy_mode = choice.mode;
    send_pieces(group, &route, 0, 0);
    post_call(group, signature_of(call));
    if (is_reduction(collective)) choose_kernel(group, call, &route);
    int error = compare_posted_calls(group, signature_of(call));
    if (error) return error;
    prefetch_buffers(group, &route);
    start_copying(&choice);
    if (route.has_two_phases || route.chunk > route.piece) error = finish_in_pieces(group, &route);
    else finish_in_one_turn(group, &route);
    finish_copying(choice, bytes);
    return error;
}
