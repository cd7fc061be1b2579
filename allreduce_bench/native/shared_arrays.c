/* The collectives on arrays from `Communicator.empty`, which need no copy into the window.
 *
 * In the first turn each rank says where its arrays are. The ranks then read and write each other's
 * arrays, and a last turn keeps each from returning while another still uses its memory. All ranks see
 * the same locations, so they choose the same way to run the call. */
#include "pairwise.h"

enum { SHARED_BLOCK_BYTES = 2048 };
/* Writing lines that another core has in its own cache is slower than reading them. So while all that a
 * rank needs is this small, it reads that itself, and no rank writes another's array. */
enum { MAX_READ_ALONE_BYTES = 512 << 10 };

typedef struct {
    ShmGroup *group;
    const ShmCall *call;
    size_t chunk;
    char *in_memory, *out_memory; /* where this rank has mapped all inputs, and all outputs; or else NULL */
    size_t ranks_in_place;
    CopyMode mode;
} SharedCall;

static char *in_of(const SharedCall *s, size_t rank) { return s->in_memory + head_of(s->group, rank)->in.offset; }
static char *out_of(const SharedCall *s, size_t rank) { return s->out_memory + head_of(s->group, rank)->out.offset; }

static void copy_arrays(const SharedCall *s, char *to, const char *from, size_t bytes) {
    if (to != from) copy(s->mode, FROM_ARRAY | TO_ARRAY, to, from, bytes);
}

/* Reduces a span of all inputs into `out`. If `goes_to_all`, each block is then copied to the other
 * ranks' outputs. In place, the block's lines are still in this core's cache from being read. */
static void reduce_span(const SharedCall *s, Span span, char *out, int goes_to_all) {
    ShmGroup *group = s->group;
    Kernel kernel = kernel_of(group, s->call);
    size_t item_shift = __builtin_ctz(itemsize_of(dtype_of(s->call)));
    const size_t ranks = group->size, other_count = goes_to_all ? ranks - 1 : 0, divisor = s->call->divisor;
    const CopyMode mode = s->mode;
    const char **terms = group->terms;
    char *others[ranks], **other = others;
    for (size_t rank = 0; rank < ranks; rank++) terms[rank] = in_of(s, rank) + span.start;
    if (goes_to_all) EACH_PEER(peer, group) *other++ = out_of(s, peer) + span.start;
    /* Short blocks spread the prefetches, and the waits for lines of outputs that have not been read. */
    size_t max_block = mode == PLAIN && (s->ranks_in_place || !goes_to_all) ? SHARED_BLOCK_BYTES : BLOCK_BYTES;
    _Alignas(LINE) char totals[BLOCK_BYTES];
    for (size_t at = 0; at < span.bytes; at += max_block) {
        size_t block = smaller(max_block, span.bytes - at);
        for (size_t rank = 0; mode != PLAIN && rank < ranks; rank++) prefetch_block_ahead(terms[rank] + at, NULL);
        char *result = max_block == BLOCK_BYTES ? totals : out + at;
        kernel(terms, ranks, at, result, block >> item_shift, divisor);
        if (result == totals) copy(mode, TO_ARRAY, out + at, result, block);
        for (size_t index = 0; index < other_count; index++) copy(mode, TO_ARRAY, others[index] + at, result, block);
    }
}

/* Each peer reads the root's array. If it is large, the root helps by writing the start of every peer's. */
static void broadcast(const SharedCall *s) {
    size_t root = root_of(s->call), start = s->call->bytes > MAX_READ_ALONE_BYTES ? s->chunk : 0;
    if (s->group->rank != root) copy_arrays(s, s->call->out + start, out_of(s, root) + start, s->call->bytes - start);
    else EACH_PEER(peer, s->group) copy_arrays(s, out_of(s, peer), s->call->out, start);
}

/* Copies what one rank sends to another in an allgather or an all-to-all. One of them is this rank. */
static void copy_chunk(const SharedCall *s, size_t from, size_t to) {
    const ShmCall *call = s->call;
    size_t me = s->group->rank;
    const size_t *in_starts = call->in_starts ? head_of(s->group, from)->starts : NULL;
    const size_t *out_starts = call->in_starts ? head_of(s->group, to)->starts + s->group->size + 1 : NULL;
    size_t start = collective_of(call) == ALLGATHER ? 0 : chunk_span(call, in_starts, s->chunk, to).start;
    Span target = chunk_span(call, out_starts, s->chunk, from);
    copy_arrays(s, (to == me ? call->out : out_of(s, to)) + target.start,
                (from == me ? call->in : in_of(s, from)) + start, target.bytes);
}

/* Runs an all-to-all in place. Each rank of a pair swaps one half of their two chunks. */
static void swap_chunks(const SharedCall *s) {
    size_t me = s->group->rank, half = s->chunk / 2 / LINE * LINE;
    _Alignas(LINE) char held[SHARED_BLOCK_BYTES];
    EACH_PEER(peer, s->group) {
        char *ours = s->call->out + peer * s->chunk, *theirs = out_of(s, peer) + me * s->chunk;
        for (size_t at = me < peer ? 0 : half, end = me < peer ? half : s->chunk; at < end; at += SHARED_BLOCK_BYTES) {
            size_t bytes = smaller(SHARED_BLOCK_BYTES, end - at);
            copy(s->mode, FROM_ARRAY, held, ours + at, bytes);
            copy(s->mode, FROM_ARRAY, ours + at, theirs + at, bytes);
            memcpy(theirs + at, held, bytes);
        }
    }
}

static int barrier(ShmGroup *group) {
    if (!is_pairwise(group)) return tree_barrier(group);
    post(group, 0);
    return wait_for_posts(group, 0);
}

/* Returns whether each rank that gets the result of an all-reduce or a reduce computes all of it. */
static int reduces_alone(const SharedCall *s) {
    int is_small = s->call->bytes * s->group->size <= MAX_READ_ALONE_BYTES;
    if (!s->in_memory || !is_pairwise(s->group)) return 0;
    if (collective_of(s->call) == REDUCE) return is_small || !s->out_memory;
    return is_small && s->group->size == 2 && !s->ranks_in_place;
}

/* Does this rank's share of the call, or else returns NEEDS_WINDOW. */
static int do_own_share(const SharedCall *s) {
    const ShmCall *call = s->call;
    size_t me = s->group->rank, collective = collective_of(call), root = root_of(call);
    Span own = chunk_span(call, NULL, s->chunk, me);
    if (is_reduction(collective) && !s->in_memory) return NEEDS_WINDOW;
    if (collective == REDUCE_SCATTER) {
        reduce_span(s, own, call->out, 0);
    } else if (is_reduction(collective) && reduces_alone(s)) {
        if (collective == ALLREDUCE || me == root) reduce_span(s, (Span){0, call->bytes}, call->out, 0);
    } else if (collective == ALLREDUCE) {
        reduce_span(s, own, call->out + own.start, 1);
    } else if (collective == REDUCE) {
        if (!s->out_memory) return NEEDS_WINDOW;
        reduce_span(s, own, out_of(s, root) + own.start, 0);
    } else if (collective == BROADCAST) {
        broadcast(s);
    } else if (collective == ALLTOALL && s->ranks_in_place) {
        if (s->ranks_in_place < s->group->size || !s->out_memory) return NEEDS_WINDOW;
        swap_chunks(s);
    } else {
        copy_chunk(s, me, me);
        EACH_PEER(peer, s->group) s->in_memory ? copy_chunk(s, peer, me) : copy_chunk(s, me, peer);
    }
    return 0;
}

/* If only the inputs or only the outputs are shared, an all-reduce runs as a reduce_scatter and an allgather.
 * The half that works on the shared arrays then needs no copy into the window. */
static int reduce_scatter_and_allgather(const SharedCall *s) {
    ShmCall first = *s->call, second = *s->call;
    first.code += REDUCE_SCATTER - ALLREDUCE, second.code += ALLGATHER - ALLREDUCE;
    first.chunk = second.chunk = s->chunk;
    second.in = first.out += chunk_span(s->call, NULL, s->chunk, s->group->rank).start;
    int error = run_call(s->group, &first);
    return error ? error : run_call(s->group, &second);
}

/* Writes only what has changed, so that the peers' copies of these cache lines stay valid. */
static void publish(void *to, const void *from, size_t bytes) {
    if (memcmp(to, from, bytes)) memcpy(to, from, bytes);
}

static int announce_arrays(ShmGroup *group, const ShmCall *call, Location in, Location out) {
    PartHead *head = head_of(group, group->rank);
    publish(&head->in, &in, sizeof in), publish(&head->out, &out, sizeof out);
    publish(&head->checksum, &call->checksum, sizeof call->checksum);
    if (call->in_starts) {
        size_t count = group->size + 1;
        publish(head->starts, call->in_starts, count * sizeof(size_t));
        publish(head->starts + count, call->out_starts, count * sizeof(size_t));
    }
    return compare_calls(group, (Signature){call->code | HAS_SHARED_ARRAY, call->bytes});
}

int run_shared_arrays(ShmGroup *group, const ShmCall *call, Location in, Location out) {
    int error = announce_arrays(group, call, in, out);
    if (error) return error;
    /* A rank keeps an allocation mapped only while it has an array there. So it can count on reaching its
     * peers' arrays only if they lie in the same allocation as its own. */
    size_t collective = collective_of(call), checksum = 0;
    SharedCall s = {group, call, chunk_of(group, call), in.id ? (char *)call->in - in.offset : NULL,
                    out.id ? call->out - out.offset : NULL};
    for (size_t rank = 0; rank < group->size; rank++) {
        const PartHead *head = head_of(group, rank);
        if (head->in.id != in.id) s.in_memory = NULL;
        if (head->out.id != out.id) s.out_memory = NULL;
        s.ranks_in_place += head->in.id == head->out.id && head->in.offset == head->out.offset;
        checksum += head->checksum;
    }
    if (collective == REDUCE && head_of(group, root_of(call))->out.id == in.id) s.out_memory = s.in_memory;
    if (checksum) return barrier(group) ? ABORTED : COUNTS_DIFFER;
    if (!s.in_memory && !s.out_memory) return NEEDS_WINDOW;
    if (collective == ALLREDUCE && !(s.in_memory && s.out_memory) && !reduces_alone(&s))
        return barrier(group) ? ABORTED : reduce_scatter_and_allgather(&s);
    int is_in_place = runs_in_place(call);
    size_t bytes = moved_bytes(group, call);
    CopyChoice choice = choose_copy_mode(group->trials[collective][1][is_in_place], bytes, !is_in_place);
    s.mode = choice.mode;
    start_copying(&choice);
    if (do_own_share(&s)) return NEEDS_WINDOW;
    finish_copying(choice, bytes);
    /* A rank may have given up while it waited here, and reused its array before this one had read it. */
    if (barrier(group)) return ABORTED;
    atomic_thread_fence(memory_order_acquire);
    return has_failed(group) ? ABORTED : 0;
}
