/* Runs and times a list of calls with no Python between them. */
#include <time.h>

#include "native.h"

typedef uintptr_t Word;
typedef int (*Function)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

int run_plan(Plan plan) {
    for (const Call *call = plan.calls; call < plan.calls + plan.count; call++) {
        const Word *a = call->arguments;
        int error = ((Function)call->function)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7],
                                               a[8], a[9], a[10], a[11]);
        if (error) return error;
    }
    return 0;
}

int time_plan(Plan before, Plan timed, Plan after, size_t repeats, size_t steps, double *seconds) {
    for (size_t step = 0; step < steps; step++) {
        struct timespec start, end;
        int error = run_plan(before);
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (size_t repeat = 0; repeat < repeats && !error; repeat++) error = run_plan(timed);
        clock_gettime(CLOCK_MONOTONIC, &end);
        if (error || (error = run_plan(after))) return error;
        seconds[step] = (end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9) / repeats;
    }
    return 0;
}

int repeat_plan(const Call *calls, size_t count, size_t repeats) {
    int error = 0;
    while (repeats-- && !error) error = run_plan((Plan){calls, count});
    return error;
}

/* Moves the words of a plan that point into one slot of a pool on to the next slot. */
int rotate_pointers(Word *words, const size_t *places, size_t count, size_t slot_bytes, Word pool,
                    size_t pool_bytes) {
    for (const size_t *place = places; place < places + count; place++) {
        Word next = words[*place] + slot_bytes;
        words[*place] = next < pool + pool_bytes ? next : next - pool_bytes;
    }
    return 0;
}
