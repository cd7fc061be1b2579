/* Choosing how a collective among two or more ranks of one host is run. */
#include "pairwise.h"

/* Below this size, the window's copies cost less than the second turn that shared arrays need. */
enum { MIN_SHARED_BYTES = 16 << 10 };
/* From this size, ranks that could reduce in pairs are quicker in a ring. */
enum { MIN_RING_BYTES = 2 << 20 };

int compare_calls(ShmGroup *group, Signature own) {
    if (!is_pairwise(group)) return compare_calls_in_tree(group, own);
    post_call(group, own);
    return compare_posted_calls(group, own);
}

static int run_through_window(ShmGroup *group, const ShmCall *call) {
    size_t collective = collective_of(call);
    if (collective == BARRIER || collective >= EMPTY) return compare_calls(group, signature_of(call));
    if (is_pairwise(group)) {
        if (call->bytes >= MIN_RING_BYTES && group->size >= MIN_TREE_RANKS && is_reduction(collective) &&
            !needs_wide_form(dtype_of(call), op_of(call)))
            return run_outbox_reduction(group, call);
        return collective == ALLTOALLV ? run_pairwise_alltoallv(group, call) : run_pairwise(group, call);
    }
    if (!is_reduction(collective)) return run_outbox_copies(group, call);
    return fits_in_tree(call) ? reduce_in_tree(group, call) : run_outbox_reduction(group, call);
}

/* After a disagreement, returns whether it was only about which ranks have shared arrays. */
static int agree_apart_from_sharing(ShmGroup *group) {
    int agree = 1;
    for (Signature *one = group->signatures; one < group->signatures + group->size; one++) {
        one->code &= ~HAS_SHARED_ARRAY;
        agree &= one->code == group->signatures->code && one->bytes == group->signatures->bytes;
    }
    return agree;
}

static int run_where_arrays_are(ShmGroup *group, const ShmCall *call) {
    if (!atomic_load_explicit(&shared_memory_count, memory_order_relaxed) ||
        (call->bytes < MIN_SHARED_BYTES && !call->in_starts))
        return run_through_window(group, call);
    Location out = locate(call->out), in = collective_of(call) == BROADCAST ? out : locate(call->in);
    return in.id || out.id ? run_shared_arrays(group, call, in, out) : run_through_window(group, call);
}

int run_call(ShmGroup *group, const ShmCall *call) {
    if (has_failed(group)) return ABORTED;
    int error = run_where_arrays_are(group, call);
    if (error == NEEDS_WINDOW || (error == DISAGREED && agree_apart_from_sharing(group)))
        return run_through_window(group, call);
    return error;
}

int shm_collective(ShmGroup *group, size_t code, const char *in, char *out, size_t bytes, size_t divisor,
                   size_t chunk) {
    ShmCall call = {code, in, out, bytes, divisor, chunk};
    if (bytes <= LINE - sizeof(Header) && collective_of(&call) == ALLREDUCE && is_pairwise(group))
        return has_failed(group) ? ABORTED : allreduce_in_cache_line(group, &call);
    return run_call(group, &call);
}

int shm_alltoallv(ShmGroup *group, size_t code, const char *in, const size_t *in_starts, char *out,
                  const size_t *out_starts, uint64_t checksum) {
    return run_call(group, &(ShmCall){code, in, out, 0, 1, 0, in_starts, out_starts, checksum});
}
