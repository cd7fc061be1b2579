/* The collectives that only move data, through the ranks' outboxes. */
#include "outbox.h"

/* Takes the turn that hands over the piece at this offset. The first one also compares the calls. */
static int hand_over(ShmGroup *group, const ShmCall *call, CopyChoice *choice, size_t at) {
    if (at) return tree_barrier(group);
    int error = compare_calls_in_tree(group, signature_of(call));
    start_copying(choice);
    return error;
}

static int broadcast(ShmGroup *group, const ShmCall *call) {
    size_t root = root_of(call), piece = cell_bytes(group, smaller(PIECE_BYTES, call->bytes / 4 + LINE), 1);
    CopyChoice choice = choose_mode(group, call);
    for (size_t at = 0; !at || at < call->bytes; at += piece) {
        size_t bytes = smaller(piece, call->bytes - at);
        if (group->rank == root) copy(choice.mode, FROM_ARRAY, outbox_of(group, root, TO_FILL), call->out + at, bytes);
        int error = hand_over(group, call, &choice, at);
        if (error) return error;
        if (group->rank != root) copy(choice.mode, TO_ARRAY, call->out + at, outbox_of(group, root, TO_READ), bytes);
    }
    finish_copying(choice, call->bytes);
    return 0;
}

static int allgather(ShmGroup *group, const ShmCall *call) {
    size_t chunk = chunk_of(group, call), cell = cell_bytes(group, 8 * PIECE_BYTES / group->size, 1);
    Span own = chunk_span(call, NULL, chunk, group->rank);
    CopyChoice choice = choose_mode(group, call);
    for (size_t at = 0; !at || at < chunk; at += cell) {
        size_t bytes = part_of(own, at, cell).bytes;
        copy(choice.mode, FROM_ARRAY, outbox_of(group, group->rank, TO_FILL), call->in + at, bytes);
        int error = hand_over(group, call, &choice, at);
        if (error) return error;
        if (call->in != call->out + own.start)
            copy(choice.mode, TO_ARRAY, call->out + own.start + at, call->in + at, bytes);
        EACH_PEER(peer, group) {
            Span piece = part_of(chunk_span(call, NULL, chunk, peer), at, cell);
            copy(choice.mode, TO_ARRAY, call->out + piece.start, outbox_of(group, peer, TO_READ), piece.bytes);
        }
    }
    finish_copying(choice, call->bytes);
    return 0;
}

/* A rank sends nothing to itself through its outbox, so its own cell is free for the preface. */
static void write_preface(ShmGroup *group, const ShmCall *call, size_t cell) {
    Preface own = {call->checksum, 0};
    for (size_t rank = 0; rank < group->size; rank++)
        own.longest = larger(own.longest, chunk_span(call, call->in_starts, 0, rank).bytes);
    *(Preface *)(outbox_of(group, group->rank, TO_FILL) + group->rank * cell) = own;
}

static Preface combine_prefaces(const ShmGroup *group, size_t cell) {
    Preface all = {0};
    for (size_t rank = 0; rank < group->size; rank++)
        add_preface(&all, (const Preface *)(outbox_of(group, rank, TO_READ) + rank * cell));
    return all;
}

/* Returns the cell for a piece from one rank to another. A pair's two cells change direction with every
 * piece, so that a rank writes the cache lines that it has just read. All are in the first piece's half. */
static char *pair_cell(const ShmGroup *group, size_t cell, size_t piece, size_t half, size_t from, size_t to) {
    if (piece % 2) return outbox_of(group, to, !half) + from * cell;
    return outbox_of(group, from, half) + to * cell;
}

static int alltoall(ShmGroup *group, const ShmCall *call) {
    size_t me = group->rank, chunk = chunk_of(group, call), pieces = 1;
    size_t cell = cell_bytes(group, PIECE_BYTES / group->size, group->size);
    if (call->in_starts) write_preface(group, call, cell);
    else cell = smaller(cell, chunk / LINE * LINE + LINE);
    CopyChoice choice = choose_mode(group, call);
    for (size_t piece = 0, at = 0; piece < pieces; piece++, at += cell) {
        EACH_PEER(peer, group) {
            Span sent = part_of(chunk_span(call, call->in_starts, chunk, peer), at, cell);
            char *to = pair_cell(group, cell, piece, TO_FILL, me, peer);
            copy(choice.mode, FROM_ARRAY, to, call->in + sent.start, sent.bytes);
        }
        int error = hand_over(group, call, &choice, at);
        if (error) return error;
        if (!piece) {
            Preface all = call->in_starts ? combine_prefaces(group, cell) : (Preface){0, chunk};
            if (all.checksum) return COUNTS_DIFFER;
            pieces = larger(1, (all.longest + cell - 1) / cell);
        }
        for (size_t rank = 0; rank < group->size; rank++) {
            Span received = part_of(chunk_span(call, call->out_starts, chunk, rank), at, cell);
            const char *from = rank == me ? call->in + chunk_span(call, call->in_starts, chunk, me).start + at
                                          : pair_cell(group, cell, piece, TO_READ, rank, me);
            char *to = call->out + received.start;
            if (to != from) copy(choice.mode, TO_ARRAY, to, from, received.bytes);
        }
    }
    finish_copying(choice, moved_bytes(group, call));
    return pieces % 2 ? 0 : tree_barrier(group); /* or the next call would fill the half that is being read */
}

int run_outbox_copies(ShmGroup *group, const ShmCall *call) {
    size_t collective = collective_of(call);
    return (collective == BROADCAST ? broadcast : collective == ALLGATHER ? allgather : alltoall)(group, call);
}
