/* A fixed amount of work, which stands for a model's compute while a collective is under way. */
#include <time.h>

#include "native.h"

enum { UNIT_VALUES = 256, IDLE_UNIT_NANOSECONDS = 100 };

static void work(float *values, size_t count, size_t *position, size_t units) {
    if (!count) {
        size_t nanoseconds = units * IDLE_UNIT_NANOSECONDS;
        struct timespec left = {nanoseconds / 1000000000, nanoseconds % 1000000000};
        while (units && nanosleep(&left, &left)) continue;
        return;
    }
    for (; units--; *position = (*position + UNIT_VALUES) % count)
        for (float *value = values + *position; value < values + *position + UNIT_VALUES; value++)
            *value = *value * 0.5f + 1.0f;
}

/* Updates `*units` runs of values, going round the array, or with no array sleeps instead. It stops
 * `*polls` times to run the `poll` plan. Its time goes to `seconds[*steps]`, which wraps at `capacity`. */
int run_compute(const size_t *units, const size_t *polls, float *values, size_t count, size_t *position,
                const PlanCall *poll, size_t poll_count, double *seconds, size_t capacity, size_t *steps) {
    double start = monotonic_seconds();
    for (size_t part = 0, parts = *polls + 1; part < parts; part++) {
        int error = part ? run_plan(poll, poll_count) : 0;
        if (error) return error;
        work(values, count, position, *units * (part + 1) / parts - *units * part / parts);
    }
    seconds[(*steps)++ % capacity] = monotonic_seconds() - start;
    return 0;
}
