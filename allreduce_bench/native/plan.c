/* Runs and times a plan, with no Python between its calls. */
#include <string.h>
#include <time.h>

#include "native.h"

typedef uintptr_t Word;
typedef int (*Function)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

/* Makes the calls in order, and stops at the first that returns an error. */
int run_plan(const PlanCall *calls, size_t count) {
    for (const PlanCall *call = calls; call < calls + count; call++) {
        const Word *a = call->arguments;
        int error = ((Function)call->function)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7],
                                               a[8], a[9], a[10], a[11]);
        if (error) return error;
    }
    return 0;
}

int repeat_plan(const PlanCall *calls, size_t count, size_t repeats) {
    int error = 0;
    while (repeats-- && !error) error = run_plan(calls, count);
    return error;
}

/* Stores, for each step, the mean time of `repeats` runs of `timed`. The other plans are not timed. */
int time_plan(const PlanCall *before, size_t before_count, const PlanCall *timed, size_t timed_count,
              const PlanCall *after, size_t after_count, size_t repeats, size_t steps, double *seconds) {
    for (size_t step = 0; step < steps; step++) {
        struct timespec start, end;
        int error = run_plan(before, before_count);
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (size_t repeat = 0; repeat < repeats && !error; repeat++) error = run_plan(timed, timed_count);
        clock_gettime(CLOCK_MONOTONIC, &end);
        if (error || (error = run_plan(after, after_count))) return error;
        seconds[step] = (end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9) / repeats;
    }
    return 0;
}

/* Advances the plan's words at `indices`, which point into one slot of a pool, to the next slot. */
int rotate_pointers(Word *words, const size_t *indices, size_t count, size_t slot_bytes, Word pool,
                    size_t pool_bytes) {
    for (const size_t *index = indices; index < indices + count; index++) {
        Word next = words[*index] + slot_bytes;
        words[*index] = next < pool + pool_bytes ? next : next - pool_bytes;
    }
    return 0;
}

int copy_bytes(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return 0;
}

int require_equal(const void *a, const void *b, size_t bytes, int error) {
    return memcmp(a, b, bytes) ? error : 0;
}
