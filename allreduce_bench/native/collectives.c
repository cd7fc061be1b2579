/* The collectives among two or more ranks of one host. A Route describes each: which rank sends which
 * chunk to which, and how it is used there. Chunks travel in pieces, which alternate between the lanes. */
#include "shm_group.h"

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
    size_t before = route->has_two_phases ? smaller(route->bytes, rank * route->chunk) : 0;
    size_t length = smaller(route->chunk, route->bytes - before);
    return smaller(route->piece, length - smaller(length, at));
}

static char *message_of(const ShmGroup *group, const Route *route, size_t lane, size_t peer) {
    return (char *)group->owned[lane][peer] + route->start;
}

static void send_pieces(ShmGroup *group, const Route *route, size_t lane, size_t at) {
    EACH_PEER(peer, group)
        if (includes(route->to, peer))
            copy(route->copy_mode, FROM_ARRAY, message_of(group, route, lane, peer),
                 route->in + peer * route->in_stride + at, piece_bytes(route, peer, at));
}

static void receive_pieces(ShmGroup *group, const Route *route, size_t lane, size_t at) {
    EACH_PEER(peer, group)
        if (includes(route->from, peer))
            copy(route->copy_mode, TO_ARRAY, route->out + peer * route->out_stride + at,
                 message_of(group, route, lane, peer), piece_bytes(route, peer, at));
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
            if (at >= span && at - span < route->chunk) {
                if ((at > span || route->has_two_phases) && wait_for_posts(group, lane)) return ABORTED;
                if (only_copies || route->has_two_phases) receive_pieces(group, route, lane, at - span);
                else if (route->keeps_own) complete_own_piece(group, route, lane, at - span);
            }
            if (at >= route->chunk) continue;
            if (at) send_pieces(group, route, lane, at), post(group, lane);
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

static void use_two_phases(Route *route, size_t ranks) {
    route->has_two_phases = 1;
    route->chunk = (route->bytes + ranks * LINE - 1) / (ranks * LINE) * LINE;
    route->in_stride = route->out_stride = route->chunk;
}

static void choose_kernel(const ShmGroup *group, size_t code, Route *route) {
    size_t dtype = code % (1 << OP_SHIFT) >> DTYPE_SHIFT;
    route->kernel = kernel_for(group->instruction_set, dtype, code % (1 << ROOT_SHIFT) >> OP_SHIFT);
    route->item_shift = __builtin_ctz(itemsize_of(dtype));
}

static void choose_route(const ShmGroup *group, size_t code, Route *route) {
    size_t collective = code % (1 << DTYPE_SHIFT), size = group->size, bytes = route->bytes;
    size_t root = route->root = code >> ROOT_SHIFT;
    int is_root = group->rank == root, is_large = bytes * (size - 1) > MAX_ONE_TURN_BYTES;
    if (is_reduction(collective)) choose_kernel(group, code, route);
    switch (collective) {
    case ALLREDUCE:
        if (is_large) use_two_phases(route, size);
        break;
    case REDUCE: /* between two ranks, a second phase would only add to the root's work */
        route->keeps_own = is_root, route->from = is_root ? ALL_PEERS : NO_PEER;
        if (is_large && size > 2) use_two_phases(route, size);
        else route->to = root;
        break;
    case BROADCAST:
        route->in = route->out, route->to = is_root ? ALL_PEERS : NO_PEER, route->keeps_own = 0;
        if (is_large && size > 2) use_two_phases(route, size), route->keeps_own = !is_root;
        route->from = is_root ? NO_PEER : route->has_two_phases ? ALL_PEERS : (long)root;
        break;
    case REDUCE_SCATTER: route->in_stride = route->chunk = bytes / size; break;
    case ALLGATHER: route->out_stride = route->chunk = bytes / size; break;
    case ALLTOALL: route->in_stride = route->out_stride = route->chunk = bytes / size; break;
    default: route->chunk = 0, route->to = NO_PEER;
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
static int allreduce_in_cache_line(ShmGroup *group, size_t code, const char *in, char *out, size_t bytes,
                                   size_t divisor) {
    EACH_PEER(peer, group) memcpy(group->owned[0][peer] + 1, in, bytes);
    Route route;
    choose_kernel(group, code, &route);
    int error = compare_calls(group, (Signature){code, bytes});
    if (error) return error;
    EACH_PEER(peer, group) group->terms[peer] = (char *)(group->owned[0][peer] + 1);
    group->terms[group->rank] = in;
    route.kernel(group->terms, group->size, 0, out, bytes >> route.item_shift, divisor);
    return 0;
}

/* Runs any collective. `bytes` is the size of the larger of `in` and `out`. In place, the smaller is the
 * rank's own chunk of the larger. A broadcast uses only `out`, and a reduce uses it only on the root. */
int shm_collective(ShmGroup *group, size_t code, const char *in, char *out, size_t bytes, size_t divisor) {
    if (has_failed(group)) return ABORTED;
    size_t collective = code % (1 << DTYPE_SHIFT);
    if (collective == ALLREDUCE && bytes <= LINE - sizeof(Header))
        return allreduce_in_cache_line(group, code, in, out, bytes, divisor);
    Route route = {in, out, 0, 0, bytes, bytes, ALL_PEERS, ALL_PEERS, .keeps_own = 1, .divisor = divisor};
    choose_route(group, code, &route);
    int is_in_place = collective != BROADCAST && in == out;
    CopyChoice choice = choose_copy_mode(group->trials[collective][is_in_place], bytes, !is_in_place);
    route.copy_mode = choice.mode;
    send_pieces(group, &route, 0, 0);
    int error = compare_calls(group, (Signature){code, bytes});
    if (error) return error;
    prefetch_buffers(group, &route);
    if (choice.trial) choice.start = monotonic_seconds(); /* excludes the wait for a late rank */
    if (route.has_two_phases || route.chunk > route.piece) error = finish_in_pieces(group, &route);
    else finish_in_one_turn(group, &route);
    finish_copying(choice, bytes);
    return error;
}

/* All-reduces buffers that lie in shared memory, where rank r's are `r * stride` bytes beyond rank 0's. */
int shm_allreduce_resident(ShmGroup *group, size_t code, const char *first_in, char *first_out,
                           size_t stride, size_t bytes, size_t divisor) {
    size_t me = group->rank;
    if (bytes <= BLOCK_BYTES)
        return shm_collective(group, code, first_in + me * stride, first_out + me * stride, bytes, divisor);
    Route route = {.bytes = bytes};
    choose_kernel(group, code, &route);
    use_two_phases(&route, group->size);
    CopyChoice choice = choose_copy_mode(group->resident_trials, bytes, 1);
    int error = compare_calls(group, (Signature){code, bytes});
    if (error) return error;
    choice.start = choice.trial ? monotonic_seconds() : 0;
    for (size_t rank = 0; rank < group->size; rank++) group->terms[rank] = first_in + rank * stride;
    _Alignas(LINE) char totals[BLOCK_BYTES];
    size_t end = smaller(bytes, (me + 1) * route.chunk);
    for (size_t at = me * route.chunk; at < end; at += BLOCK_BYTES) {
        size_t block = smaller(BLOCK_BYTES, end - at);
        for (size_t rank = 0; choice.mode != PLAIN && rank < group->size; rank++)
            prefetch_block_ahead(group->terms[rank] + at, NULL);
        route.kernel(group->terms, group->size, at, totals, block >> route.item_shift, divisor);
        for (size_t rank = 0; rank < group->size; rank++)
            copy(choice.mode, TO_ARRAY, first_out + rank * stride + at, totals, block);
    }
    finish_copying(choice, bytes);
    post(group, 0);
    return wait_for_posts(group, 0);
}
