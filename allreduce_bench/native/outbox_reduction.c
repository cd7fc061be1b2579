/* Reductions through the ranks' outboxes.
 *
 * Neighbouring ranks form a ring, and add their terms into one set of sums, so that only one copy of the
 * array for each ring enters the window. Each rank then reduces one slice of all rings' sums, and writes it
 * once for all to read. For large arrays, a ring has all the ranks that share a cache. */
#include "outbox.h"

enum {
    MIN_STEP_BYTES = 32 << 10, /* what a rank must add in one step of a ring, to make up for the wait */
    RING_PIECE_BYTES = 512 << 10,
    MIN_RING_RANKS = 4, /* a smaller ring saves less than its extra turn costs */
};

/* A reduction goes a piece at a time, and each rank completes one slice of every piece. */
typedef struct {
    const ShmCall *call;
    const Rings *rings;
    Kernel kernel;
    size_t itemsize, chunk, cell;
    size_t result_offset; /* of the cell for a completed slice, in an outbox */
    CopyMode mode;
} Reduction;

/* Returns a rank's slice of a piece. A piece is contiguous, unless each rank must get its own chunk. */
static Span slice_of(const ShmGroup *group, const Reduction *r, size_t piece, size_t rank) {
    if (collective_of(r->call) == REDUCE_SCATTER)
        return part_of(chunk_span(r->call, NULL, r->chunk, rank), piece * r->cell, r->cell);
    return part_of((Span){0, r->call->bytes}, (piece * group->size + rank) * r->cell, r->cell);
}

/* Returns the cell with a ring's sum of a rank's slice. The cells are dealt out to the members' outboxes. */
static char *ring_sum(const ShmGroup *group, const Reduction *r, size_t ring, size_t rank, size_t half) {
    size_t first = r->rings->starts[ring], size = r->rings->starts[ring + 1] - first;
    return outbox_of(group, r->rings->members[first + rank % size], half) + rank / size * r->cell;
}

/* Adds this rank's terms of a piece to its ring's sums. At each step the members work on different
 * cells, and then each takes over those of the next member. Only the first step copies. */
static int add_to_ring(ShmGroup *group, const Reduction *r, size_t piece) {
    const Rings *rings = r->rings;
    size_t first = rings->starts[rings->own], size = rings->starts[rings->own + 1] - first;
    size_t next = rings->members[first + (rings->position + 1) % size];
    for (size_t step = 0; step < size; step++) {
        if (step && wait_for_step(group, next, step)) return ABORTED;
        for (size_t rank = (rings->position + 1 + step) % size; rank < group->size; rank += size) {
            Span slice = slice_of(group, r, piece, rank);
            char *sum = ring_sum(group, r, rings->own, rank, TO_FILL);
            const char *terms[] = {sum, r->call->in + slice.start};
            if (!step) copy(r->mode, FROM_ARRAY, sum, terms[1], slice.bytes);
            size_t block = r->mode == PLAIN ? r->cell : BLOCK_BYTES;
            for (size_t at = 0; step && at < slice.bytes; at += block) {
                if (r->mode != PLAIN) prefetch_block_ahead(terms[1] + at, NULL);
                r->kernel(terms, 2, at, sum + at, smaller(block, slice.bytes - at) / r->itemsize, 1);
            }
        }
        if (step + 1 < size) report_step(group, step + 1);
    }
    return 0;
}

/* Reduces all rings' sums of this rank's slice, into its chunk of the result or else into its outbox. */
static void complete_slice(ShmGroup *group, const Reduction *r, size_t piece) {
    for (size_t ring = 0; ring < r->rings->count; ring++)
        group->terms[ring] = ring_sum(group, r, ring, group->rank, TO_READ);
    char *out = outbox_of(group, group->rank, TO_FILL) + r->result_offset;
    if (collective_of(r->call) == REDUCE_SCATTER) out = r->call->out + piece * r->cell;
    size_t count = slice_of(group, r, piece, group->rank).bytes / r->itemsize;
    r->kernel(group->terms, r->rings->count, 0, out, count, r->call->divisor);
}

static void collect_slices(ShmGroup *group, const Reduction *r, size_t piece) {
    for (size_t rank = 0; rank < group->size; rank++) {
        Span slice = slice_of(group, r, piece, rank);
        const char *result = outbox_of(group, rank, TO_READ) + r->result_offset;
        copy(r->mode, TO_ARRAY, r->call->out + slice.start, result, slice.bytes);
    }
}

/* Returns the largest rings in which each step has enough bytes to be worth its wait. A ring's partial
 * sums are rounded to the dtype. Where that will not do, each rank is a ring, and one pass takes all terms. */
static const Rings *choose_rings(const ShmGroup *group, const ShmCall *call) {
    size_t steps = call->bytes / MIN_STEP_BYTES;
    if (steps < MIN_RING_RANKS || needs_wide_form(dtype_of(call), op_of(call))) return group->rings;
    return group->rings + smaller(63 - __builtin_clzll(steps), RING_SIZES - 1);
}

int run_outbox_reduction(ShmGroup *group, const ShmCall *call) {
    size_t collective = collective_of(call), chunk = chunk_of(group, call);
    const Rings *rings = choose_rings(group, call);
    int uses_rings = rings->count < group->size;
    size_t sums = (group->size + rings->smallest - 1) / rings->smallest;
    size_t wanted = uses_rings ? larger(RING_PIECE_BYTES / group->size, MIN_STEP_BYTES) : PIECE_BYTES / group->size;
    size_t cell = smaller(cell_bytes(group, wanted, sums + 1), (chunk + LINE - 1) / LINE * LINE);
    size_t pieces = (chunk + cell - 1) / cell;
    CopyChoice choice = choose_mode(group, call);
    Reduction r = {call, rings, kernel_of(group, call), itemsize_of(dtype_of(call)), chunk, cell, sums * cell,
                   choice.mode};
    /* In a ring, a rank waits for its neighbour, which must be known to have made the same call. */
    int starts_early = !uses_rings && !is_pairwise(group);
    if (starts_early) add_to_ring(group, &r, 0);
    int error = compare_calls(group, signature_of(call));
    if (error) return error;
    start_copying(&choice);
    if (!starts_early && (add_to_ring(group, &r, 0) || tree_barrier(group))) return ABORTED;
    for (size_t piece = 0; piece < pieces; piece++) {
        int is_last = piece + 1 == pieces;
        complete_slice(group, &r, piece);
        if (is_last && collective == REDUCE_SCATTER) break;
        if ((!is_last && add_to_ring(group, &r, piece + 1)) || tree_barrier(group)) return ABORTED;
        if (collective == ALLREDUCE || (collective == REDUCE && group->rank == root_of(call)))
            collect_slices(group, &r, piece);
    }
    finish_copying(choice, call->bytes);
    return 0;
}
