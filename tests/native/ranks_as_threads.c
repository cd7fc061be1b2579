/* Mixed collectives on ranks that are threads, for the sanitizers. Takes the ranks, the steps, the
 * tree's parents and the caches, and prints how many results were wrong.
 * Every ordinary array is as long as it must be, and no longer. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "dtypes.h"
#include "shm_group.h"

static size_t ranks, steps, part_bytes;
static char *window;
static char *shared[2]; /* two memories, each with a part for every rank */
static long *parents;
static size_t *caches;
static _Atomic size_t wrong;
/* From a message in one cache line to one that eight ranks sum in a ring. */
static const size_t COUNTS[] = {1, 10, 66, 1400, 6002, 18000, 140002, 600001};
enum { KINDS = sizeof COUNTS / sizeof *COUNTS, SHARED_PART_BYTES = 5 << 20 };

/* For code that touches only its own thread's arrays, where ThreadSanitizer can find nothing. */
#define THREAD_PRIVATE __attribute__((no_sanitize("thread")))

static int never(void *context, size_t rank, double seconds) { return 0; }

/* Writes a rank's terms from position `first` on, or the sums of all ranks' terms. */
#define ALL_RANKS SIZE_MAX
THREAD_PRIVATE static void write_terms(int32_t *values, size_t count, size_t rank, size_t first, size_t step) {
    size_t terms = rank == ALL_RANKS ? ranks : 1, rank_sum = rank == ALL_RANKS ? ranks * (ranks - 1) / 2 : rank;
    for (size_t at = 0; at < count; at++) values[at] = rank_sum * 1009 + terms * ((first + at) * 7 + step);
}

/* A rank's arrays in one step. Which are shared is the same on all ranks, except in one step of four. */
typedef struct {
    size_t rank, sharing, used;
    void *ordinary[2];
} Arrays;

static int32_t *new_array(Arrays *arrays, size_t side, size_t count) {
    size_t sharing = arrays->sharing < 9 ? arrays->sharing : arrays->sharing + arrays->rank;
    size_t memory = (side ? sharing / 3 : sharing) % 3;
    if (!memory) return arrays->ordinary[side] = malloc(4 * count);
    char *start = shared[memory - 1] + arrays->rank * SHARED_PART_BYTES + arrays->used + 4 * arrays->rank;
    arrays->used += 4 * count;
    return (int32_t *)start;
}

/* These are watched by ThreadSanitizer, as a peer may be using a shared array. */
static void fill(int32_t *array, size_t count, size_t rank, size_t first, size_t step) {
    int32_t *values = malloc(4 * count);
    write_terms(values, count, rank, first, step);
    memcpy(array, values, 4 * count), free(values);
}

static void check(const int32_t *array, size_t count, size_t rank, size_t first, size_t step) {
    int32_t *values = malloc(4 * count);
    write_terms(values, count, rank, first, step);
    wrong += memcmp(array, values, 4 * count) != 0, free(values);
}

static size_t pair_count(size_t from, size_t to, size_t step) {
    size_t kind = (from * 5 + to * 3 + step * step) % (KINDS + 1);
    return kind < KINDS - 1 ? COUNTS[kind] / ranks : 0;
}

static void one_uneven_step(ShmGroup *group, size_t step, Arrays *arrays) {
    size_t rank = group->rank, in_starts[ranks + 1], out_starts[ranks + 1];
    in_starts[0] = out_starts[0] = 0;
    for (size_t peer = 0; peer < ranks; peer++) {
        in_starts[peer + 1] = in_starts[peer] + 4 * pair_count(rank, peer, step);
        out_starts[peer + 1] = out_starts[peer] + 4 * pair_count(peer, rank, step);
    }
    int32_t *in = new_array(arrays, 0, in_starts[ranks] / 4), *out = new_array(arrays, 1, out_starts[ranks] / 4);
    for (size_t peer = 0; peer < ranks; peer++)
        fill(in + in_starts[peer] / 4, pair_count(rank, peer, step), rank * ranks + peer, 0, step);
    if (step % 5 == 0)
        wrong += shm_alltoallv(group, ALLTOALLV, (char *)in, in_starts, (char *)out, out_starts, !rank) != COUNTS_DIFFER;
    wrong += shm_alltoallv(group, ALLTOALLV, (char *)in, in_starts, (char *)out, out_starts, 0) != 0;
    for (size_t peer = 0; peer < ranks; peer++)
        check(out + out_starts[peer] / 4, pair_count(peer, rank, step), peer * ranks + rank, 0, step);
}

static void one_step(ShmGroup *group, size_t step, Arrays *arrays, size_t collective, unsigned *dice) {
    size_t rank = group->rank, root = rand_r(dice) % ranks, count = collective ? COUNTS[rand_r(dice) % KINDS] : 0;
    int scatters = collective == REDUCE_SCATTER, gathers = collective == ALLGATHER;
    /* Between hosts, only the first ranks may have a chunk, and the last of those a short one. */
    size_t carriers = (scatters || gathers) && rand_r(dice) % 2 ? 1 + rand_r(dice) % ranks : 0;
    size_t chunk = count / (carriers ? carriers : ranks) + 1;
    if (!carriers && collective) count = chunk * ranks;
    Span own = part_of((Span){0, count}, rank * chunk, chunk);
    size_t in_count = gathers ? own.bytes : count, out_count = scatters ? own.bytes : count;
    size_t placing = rand_r(dice) % 5; /* the last has only some ranks in place */
    int in_place = (placing == 4 ? rank : placing) % 2 || collective == BROADCAST;
    int32_t *first = new_array(arrays, 0, in_place ? count : in_count), *in = first + (in_place && gathers) * own.start;
    int32_t *out = in_place ? first + scatters * own.start : new_array(arrays, 1, out_count);
    fill(in, in_count, rank, 0, step);
    size_t code = collective | DTYPE_int32 << DTYPE_SHIFT | root << ROOT_SHIFT, given = carriers ? 4 * chunk : 0;
    if (step % 13 == 0)
        wrong += shm_collective(group, code, (char *)in, (char *)out, rank ? 4 * count : 4 * !count, 1, rank ? given : 0) != DISAGREED;
    wrong += shm_collective(group, code, (char *)in, (char *)out, 4 * count, 1, given) != 0;
    if (collective == BROADCAST) check(out, count, root, 0, step);
    if (is_reduction(collective) && (collective != REDUCE || rank == root))
        check(out, out_count, ALL_RANKS, scatters * own.start, step);
    for (size_t peer = 0; peer < ranks && (gathers || collective == ALLTOALL); peer++) {
        Span theirs = part_of((Span){0, count}, peer * chunk, chunk);
        check(out + theirs.start, theirs.bytes, peer, gathers ? 0 : own.start, step);
    }
}

static void *live(void *rank) {
    WaitPolicy policy = {never, NULL, 0, 1e-4};
    ShmGroup *group = calloc(1, shm_group_bytes(ranks));
    Signature *signatures = malloc(ranks * sizeof *signatures);
    init_shm_group(group, &policy, window, part_bytes, (size_t)rank, ranks, signatures, parents, caches);
    unsigned dice = 1;
    for (size_t step = 0; step < steps; step++) {
        size_t collective = step % EMPTY;
        Arrays arrays = {(size_t)rank, rand_r(&dice) % 2 ? 0 : rand_r(&dice) % 12};
        if (collective == ALLTOALLV) one_uneven_step(group, step, &arrays);
        else one_step(group, step, &arrays, collective, &dice);
        free(arrays.ordinary[0]), free(arrays.ordinary[1]);
    }
    free(group), free(signatures);
    return NULL;
}

/* Each kernel, on lengths around its strips. */
static void run_kernels(void) {
    for (int set = 0; set <= best_instruction_set(); set++)
        for (size_t dtype = 0; dtype < DTYPE_COUNT; dtype++)
            for (size_t op = 0; op <= AVG; op++)
                for (size_t count = 1; count < 260; count++) {
                    char *a = calloc(count, itemsize_of(dtype)), *b = calloc(count, itemsize_of(dtype));
                    kernel_for(set, dtype, op)((const char *[]){a, b, a}, 3, 0, b, count, op == AVG ? 3 : 1);
                    free(a), free(b);
                }
}

int main(int count, char **words) {
    ranks = atoi(words[1]), steps = atoi(words[2]), part_bytes = window_part_bytes(ranks);
    window = memset(aligned_alloc(SPACING, ranks * part_bytes), 0, ranks * part_bytes);
    parents = malloc(2 * ranks * sizeof *parents), caches = malloc(ranks * sizeof *caches);
    for (size_t node = 0; node < 2 * ranks; node++) parents[node] = atol(words[3 + node]);
    for (size_t rank = 0; rank < ranks; rank++) caches[rank] = atol(words[3 + 2 * ranks + rank]);
    for (size_t id = 1; id <= 2; id++)
        add_shared_memory(id, shared[id - 1] = malloc(ranks * SHARED_PART_BYTES), ranks * SHARED_PART_BYTES);
    pthread_t threads[ranks];
    for (size_t rank = 0; rank < ranks; rank++) pthread_create(threads + rank, NULL, live, (void *)rank);
    for (size_t rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
    run_kernels();
    printf("%zu\n", (size_t)wrong);
    for (size_t id = 0; id < 2; id++) remove_shared_memory(shared[id]), free(shared[id]);
    free(window), free(parents), free(caches);
}
