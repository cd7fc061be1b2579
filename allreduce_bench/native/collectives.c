/* The collectives among the ranks of one host. Each is a route: who sends which chunk to whom, and
 * what is done with it there. Chunks travel in pieces, which alternate between the lanes. */
#include "team.h"

enum {
    DIRECT_BYTES = 32 << 10, /* to all peers together. Up to this, one turn beats two that send less */
    EARLY_BYTES = 2 << 10,   /* of all peers' messages, fetched at once */
    LEAST_PIECE_BYTES = 4 << 10,
};
enum { EVERYONE = -1, NOBODY = -2 };

typedef struct {
    const char *in;
    char *out;
    size_t in_stride, out_stride; /* from one rank's chunk to the next's; 0 if all have the same */
    size_t chunk, bytes;          /* chunks end at `bytes`, so the last may be short */
    long to, from;                /* the peers that get a chunk of `in`, and that fill `out` */
    int keeps_own;                /* this rank's own chunk goes to `out` */
    int is_relayed;               /* each rank completes its chunk, and sends it on in a second turn */
    Kernel kernel;                /* without one, a relayed chunk is the root's */
    size_t root, item_shift, divisor;
    size_t piece, start;          /* a message's most bytes, and its place in a buffer */
    Manner manner;
} Route;

static int includes(long ranks, size_t rank) { return ranks == EVERYONE || ranks == (long)rank; }

static size_t piece_bytes(const Route *route, size_t rank, size_t at) {
    size_t before = route->is_relayed ? smaller(route->bytes, rank * route->chunk) : 0;
    size_t length = smaller(route->chunk, route->bytes - before);
    return smaller(route->piece, length - smaller(length, at));
}

static char *message(const Team *team, const Route *route, size_t lane, size_t peer) {
    return (char *)team->held[lane][peer] + route->start;
}

static void send_pieces(Team *team, const Route *route, size_t lane, size_t at) {
    EACH_PEER(peer, team)
        if (includes(route->to, peer))
            copy(route->manner, FROM_ARRAY, message(team, route, lane, peer),
                 route->in + peer * route->in_stride + at, piece_bytes(route, peer, at));
}

static void take_pieces(Team *team, const Route *route, size_t lane, size_t at) {
    EACH_PEER(peer, team)
        if (includes(route->from, peer))
            copy(route->manner, TO_ARRAY, route->out + peer * route->out_stride + at,
                 message(team, route, lane, peer), piece_bytes(route, peer, at));
}

static void keep_own_piece(Team *team, const Route *route, size_t at) {
    const char *from = route->in + team->rank * route->in_stride + at;
    char *to = route->out + team->rank * route->out_stride + at;
    if (to != from)
        copy(route->manner, FROM_ARRAY | TO_ARRAY, to, from, piece_bytes(route, team->rank, at));
}

/* Terms are in rank order, so that every rank that sums the same elements gets the same bits. */
static void complete_own_piece(Team *team, const Route *route, size_t lane, size_t at) {
    size_t me = team->rank, length = piece_bytes(route, me, at);
    const char **terms = team->terms;
    EACH_PEER(peer, team) terms[peer] = message(team, route, lane, peer);
    terms[me] = route->in + me * route->in_stride + at;
    char *out = route->keeps_own ? route->out + me * route->out_stride + at : NULL;
    char *spare = (char *)terms[me ? 0 : 1];
    size_t most = route->manner == WHOLE ? length : BLOCK_BYTES;
    for (size_t done = 0; done < length; done += most) {
        size_t block = smaller(most, length - done);
        char *result = (out && route->manner != STREAMING ? out : spare) + done;
        if (route->manner != WHOLE)
            fetch_ahead(terms[me] + done, out && route->manner == PREFETCHING ? result : NULL);
        if (route->kernel)
            route->kernel(terms, team->size, done, result, block >> route->item_shift, route->divisor);
        else
            result = (char *)terms[route->root] + done;
        if (out && result != out + done) copy(route->manner, TO_ARRAY, out + done, result, block);
        if (!route->is_relayed) continue;
        EACH_PEER(peer, team)
            if (terms[peer] + done != result) memcpy((char *)terms[peer] + done, result, block);
    }
}

/* A call's first turn. Every rank sees every signature, so all of them find a disagreement here,
 * before any has written to an array. */
static inline int agree(Team *team, Signature own) {
    EACH_PEER(peer, team) {
        Header *header = team->held[0][peer];
        header->what = own.what, header->bytes = own.bytes;
    }
    post(team, 0);
    if (wait_for_posts(team, 0)) return GAVE_UP;
    int agrees = 1;
    EACH_PEER(peer, team)
        agrees &= team->held[0][peer]->what == own.what && team->held[0][peer]->bytes == own.bytes;
    if (agrees) return 0;
    EACH_PEER(peer, team)
        team->signatures[peer] = (Signature){team->held[0][peer]->what, team->held[0][peer]->bytes};
    team->signatures[team->rank] = own;
    return DISAGREED;
}

/* The first piece has been sent and agreed on. */
static int follow(Team *team, const Route *route) {
    size_t round = LANES * route->piece;
    int only_copies = !route->kernel && !route->is_relayed;
    for (size_t first = 0; first < route->chunk + round; first += round) {
        for (size_t lane = 0, at = first; lane < LANES; lane++, at += route->piece) {
            if (at >= round && at - round < route->chunk) {
                if ((at > round || route->is_relayed) && wait_for_posts(team, lane)) return GAVE_UP;
                if (only_copies || route->is_relayed) take_pieces(team, route, lane, at - round);
                else if (route->keeps_own) complete_own_piece(team, route, lane, at - round);
            }
            if (at >= route->chunk) continue;
            if (at) send_pieces(team, route, lane, at), post(team, lane);
            if (only_copies && route->keeps_own) keep_own_piece(team, route, at);
        }
        if (!route->is_relayed) continue;
        for (size_t lane = 0, at = first; lane < LANES && at < route->chunk; lane++, at += route->piece) {
            if (at && wait_for_posts(team, lane)) return GAVE_UP;
            complete_own_piece(team, route, lane, at);
            post(team, lane);
        }
    }
    return 0;
}

/* What `follow` would do, without loops that a short message's time would show. */
static void finish_in_one_turn(Team *team, const Route *route) {
    if (route->keeps_own && route->kernel) complete_own_piece(team, route, 0, 0);
    if (route->kernel) return;
    if (route->keeps_own) keep_own_piece(team, route, 0);
    take_pieces(team, route, 0, 0);
}

static void relay(Route *route, size_t ranks) {
    route->is_relayed = 1;
    route->chunk = (route->bytes + ranks * LINE - 1) / (ranks * LINE) * LINE;
    route->in_stride = route->out_stride = route->chunk;
}

static void choose_kernel(const Team *team, size_t what, Route *route) {
    size_t dtype = what >> DTYPE_SHIFT & DTYPE_MASK;
    route->kernel = kernel_for(team->instruction_set, dtype, what >> OP_SHIFT & OP_MASK);
    route->item_shift = __builtin_ctz(itemsize_of(dtype));
}

static void choose_route(const Team *team, size_t what, Route *route) {
    size_t collective = what & COLLECTIVE_MASK, size = team->size, bytes = route->bytes;
    size_t root = route->root = what >> ROOT_SHIFT;
    int is_root = team->rank == root, is_large = bytes * (size - 1) > DIRECT_BYTES;
    if (reduces(collective)) choose_kernel(team, what, route);
    switch (collective) {
    case ALLREDUCE:
        if (is_large) relay(route, size);
        break;
    case REDUCE: /* between two ranks, the root would only do more for a relay */
        route->keeps_own = is_root, route->from = is_root ? EVERYONE : NOBODY;
        if (is_large && size > 2) relay(route, size);
        else route->to = root;
        break;
    case BROADCAST:
        route->in = route->out, route->to = is_root ? EVERYONE : NOBODY, route->keeps_own = 0;
        if (is_large && size > 2) relay(route, size), route->keeps_own = !is_root;
        route->from = is_root ? NOBODY : route->is_relayed ? EVERYONE : (long)root;
        break;
    case REDUCE_SCATTER: route->in_stride = route->chunk = bytes / size; break;
    case ALLGATHER: route->out_stride = route->chunk = bytes / size; break;
    case ALLTOALL: route->in_stride = route->out_stride = route->chunk = bytes / size; break;
    default: route->chunk = 0, route->to = NOBODY;
    }
    route->start = route->chunk <= LINE - sizeof(Header) ? sizeof(Header) : LINE;
    route->piece = team->capacity;
    /* Where data flows one way, the receiver is idle until the first piece comes. */
    if ((collective == REDUCE || collective == BROADCAST) && !route->is_relayed)
        route->piece = smaller(route->piece, (bytes / 4 / LEAST_PIECE_BYTES + 1) * LEAST_PIECE_BYTES);
}

/* The next call's message will most likely overwrite these lines, and then finds them its own. */
static void claim_messages(Team *team, const Route *route) {
    size_t length = smaller(route->start + route->chunk, EARLY_BYTES), fetched = 0;
    EACH_PEER(peer, team)
        for (size_t at = LINE; at < length && fetched < EARLY_BYTES; at += LINE, fetched += LINE)
            fetch_to_write((char *)team->held[0][peer] + at);
}

/* A loss or a flag fits beside the header. Working out a route would add a fifth to its time. */
static int allreduce_in_one_line(Team *team, size_t what, const char *in, char *out, size_t bytes,
                                 size_t divisor) {
    EACH_PEER(peer, team) memcpy(team->held[0][peer] + 1, in, bytes);
    Route route;
    choose_kernel(team, what, &route);
    int error = agree(team, (Signature){what, bytes});
    if (error) return error;
    EACH_PEER(peer, team) team->terms[peer] = (char *)(team->held[0][peer] + 1);
    team->terms[team->rank] = in;
    route.kernel(team->terms, team->size, 0, out, bytes >> route.item_shift, divisor);
    return 0;
}

int shm_collective(Team *team, size_t what, const char *in, char *out, size_t bytes, size_t divisor) {
    if (has_failed(team)) return GAVE_UP;
    size_t collective = what & COLLECTIVE_MASK;
    if (collective == ALLREDUCE && bytes <= LINE - sizeof(Header))
        return allreduce_in_one_line(team, what, in, out, bytes, divisor);
    Route route = {in, out, 0, 0, bytes, bytes, EVERYONE, EVERYONE, .keeps_own = 1, .divisor = divisor};
    choose_route(team, what, &route);
    int has_read_out = collective != BROADCAST && in == out;
    Attempt attempt = next_attempt(team->trials[collective][has_read_out], bytes, !has_read_out);
    route.manner = attempt.manner;
    send_pieces(team, &route, 0, 0);
    int error = agree(team, (Signature){what, bytes});
    if (error) return error;
    claim_messages(team, &route);
    if (attempt.trial) attempt.start = now(); /* so, without the wait for a late rank */
    if (route.is_relayed || route.chunk > route.piece) error = follow(team, &route);
    else finish_in_one_turn(team, &route);
    end_attempt(attempt, bytes);
    return error;
}

int shm_allreduce_resident(Team *team, size_t what, const char *first_in, char *first_out,
                           size_t stride, size_t bytes, size_t divisor) {
    size_t me = team->rank;
    if (bytes <= BLOCK_BYTES)
        return shm_collective(team, what, first_in + me * stride, first_out + me * stride, bytes, divisor);
    Route route = {.bytes = bytes};
    choose_kernel(team, what, &route);
    relay(&route, team->size);
    Attempt attempt = next_attempt(team->resident_trials, bytes, 1);
    int error = agree(team, (Signature){what, bytes});
    if (error) return error;
    attempt.start = attempt.trial ? now() : 0;
    for (size_t rank = 0; rank < team->size; rank++) team->terms[rank] = first_in + rank * stride;
    _Alignas(LINE) char totals[BLOCK_BYTES];
    size_t end = smaller(bytes, (me + 1) * route.chunk);
    for (size_t at = me * route.chunk; at < end; at += BLOCK_BYTES) {
        size_t block = smaller(BLOCK_BYTES, end - at);
        for (size_t rank = 0; attempt.manner != WHOLE && rank < team->size; rank++)
            fetch_ahead(team->terms[rank] + at, NULL);
        route.kernel(team->terms, team->size, at, totals, block >> route.item_shift, divisor);
        for (size_t rank = 0; rank < team->size; rank++)
            copy(attempt.manner, TO_ARRAY, first_out + rank * stride + at, totals, block);
    }
    end_attempt(attempt, bytes);
    post(team, 0);
    return wait_for_posts(team, 0);
}
