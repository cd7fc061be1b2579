/* Mixed collectives on ranks that are threads, for the sanitizers. Takes the ranks and the steps, and
 * prints how many elements were wrong. Every array is as long as it must be, and no longer. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "dtypes.h"
#include "shm_group.h"

static size_t ranks, steps, part_bytes;
static char *window;
static int32_t *resident;
static _Atomic size_t wrong;
static const size_t CHUNKS[] = {1, 5, 33, 700, 3001, 9000, 70001}, RESIDENT_COUNT = 150001;

/* For code that touches only its own thread's arrays, where ThreadSanitizer can find nothing. */
#define THREAD_PRIVATE __attribute__((no_sanitize("thread")))

static int never(void *context, size_t rank, double seconds) { return 0; }
THREAD_PRIVATE static int32_t term(size_t rank, size_t at, size_t step) { return rank * 1009 + at * 7 + step; }

THREAD_PRIVATE
static int32_t wanted(size_t collective, size_t rank, size_t root, size_t chunk, size_t at, size_t step) {
    if (collective == BROADCAST) return term(root, at, step);
    if (collective == ALLGATHER) return term(at / chunk, at % chunk, step);
    if (collective == ALLTOALL) return term(at / chunk, rank * chunk + at % chunk, step);
    int32_t total = 0;
    for (size_t each = 0; each < ranks; each++)
        total += term(each, at + (collective == REDUCE_SCATTER) * rank * chunk, step);
    return total;
}

static size_t pair_count(size_t from, size_t to, size_t step) {
    size_t kinds = sizeof CHUNKS / sizeof *CHUNKS, kind = (from * 5 + to * 3 + step * step) % (kinds + 2);
    return kind < kinds ? CHUNKS[kind] : 0;
}

THREAD_PRIVATE static void one_uneven_step(ShmGroup *group, size_t step) {
    size_t rank = group->rank, in_starts[ranks + 1], out_starts[ranks + 1];
    in_starts[0] = out_starts[0] = 0;
    for (size_t peer = 0; peer < ranks; peer++) {
        in_starts[peer + 1] = in_starts[peer] + 4 * pair_count(rank, peer, step);
        out_starts[peer + 1] = out_starts[peer] + 4 * pair_count(peer, rank, step);
    }
    int32_t *in = malloc(in_starts[ranks]), *out = malloc(out_starts[ranks]);
    for (size_t peer = 0; peer < ranks; peer++)
        for (size_t at = 0; at < pair_count(rank, peer, step); at++)
            in[in_starts[peer] / 4 + at] = term(rank * ranks + peer, at, step);
    if (step % 13 == 0)
        wrong += shm_alltoallv(group, ALLTOALLV, (char *)in, in_starts, (char *)out, out_starts, !rank) != COUNTS_DIFFER;
    wrong += shm_alltoallv(group, ALLTOALLV, (char *)in, in_starts, (char *)out, out_starts, 0) != 0;
    for (size_t peer = 0; peer < ranks; peer++)
        for (size_t at = 0; at < pair_count(peer, rank, step); at++)
            if (out[out_starts[peer] / 4 + at] != term(peer * ranks + rank, at, step)) wrong++;
    free(in), free(out);
}

THREAD_PRIVATE static void one_step(ShmGroup *group, size_t step, unsigned *dice) {
    size_t rank = group->rank, collective = rand_r(dice) % ALLTOALLV, root = rand_r(dice) % ranks;
    size_t chunk = CHUNKS[rand_r(dice) % (sizeof CHUNKS / sizeof *CHUNKS)];
    size_t count = collective == BARRIER ? 0 : chunk * ranks;
    size_t in_count = collective == ALLGATHER ? chunk : count;
    size_t out_count = collective == REDUCE_SCATTER ? chunk : count;
    int in_place = rand_r(dice) % 2 || collective == BROADCAST;
    int32_t *first = malloc(4 * (in_place ? count : in_count)), *second = malloc(4 * out_count);
    int32_t *in = first + (in_place && in_count < count) * rank * chunk;
    int32_t *out = in_place ? first + (out_count < count) * rank * chunk : second;
    for (size_t at = 0; at < in_count; at++) in[at] = term(rank, at, step);
    size_t code = collective | DTYPE_int32 << DTYPE_SHIFT | root << ROOT_SHIFT;
    if (step % 13 == 0)
        wrong += shm_collective(group, code, (char *)in, (char *)out, rank ? 4 * count : 4 * !count, 1) != DISAGREED;
    wrong += shm_collective(group, code, (char *)in, (char *)out, 4 * count, 1) != 0;
    for (size_t at = 0; at < out_count && (collective != REDUCE || rank == root); at++)
        if (out[at] != wanted(collective, rank, root, chunk, at, step)) wrong++;
    free(first), free(second);
}

static void one_resident_step(ShmGroup *group, size_t step) {
    int32_t *own = resident + group->rank * RESIDENT_COUNT;
    size_t bytes = 4 * RESIDENT_COUNT;
    for (size_t at = 0; at < RESIDENT_COUNT; at++) own[at] = term(group->rank, at, step);
    shm_allreduce_resident(group, ALLREDUCE | DTYPE_int32 << DTYPE_SHIFT, (char *)resident, (char *)resident, bytes, bytes, 1);
    for (size_t at = 0; at < RESIDENT_COUNT; at++)
        if (own[at] != wanted(ALLREDUCE, 0, 0, 0, at, step)) wrong++;
}

static void *live(void *rank) {
    WaitPolicy policy = {never, NULL, 0, 1e-4};
    ShmGroup *group = calloc(1, shm_group_bytes(ranks));
    Signature *signatures = malloc(ranks * sizeof *signatures);
    init_shm_group(group, &policy, window, part_bytes, (size_t)rank, ranks, signatures);
    unsigned dice = 1;
    for (size_t step = 0; step < steps; step++) {
        one_step(group, step, &dice);
        if (step % 5 == 0) one_uneven_step(group, step);
        if (step % 30 == 0) one_resident_step(group, step);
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
    window = calloc(ranks, part_bytes), resident = calloc(ranks * RESIDENT_COUNT, 4);
    pthread_t threads[ranks];
    for (size_t rank = 0; rank < ranks; rank++) pthread_create(threads + rank, NULL, live, (void *)rank);
    for (size_t rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
    run_kernels();
    printf("%zu\n", (size_t)wrong);
    free(window), free(resident);
}
