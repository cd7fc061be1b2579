#pragma once
#include <stddef.h>
#include <stdint.h>

/* timing.c. A call is a function's address and its arguments, each one machine word. That fits
 * every MPI function that we use on 64-bit Linux, so no MPI header or library is needed here.
 * Every function below can be such a call, and like MPI's returns 0 for success. */
enum { MAX_ARGUMENTS = 12 };
typedef struct {
    uintptr_t function, arguments[MAX_ARGUMENTS];
} Call;

typedef struct {
    const Call *calls;
    size_t count;
} Plan;

int run_plan(Plan plan);
int time_plan(Plan before, Plan timed, Plan after, size_t repeats, size_t steps, double *seconds);
int repeat_plan(const Call *calls, size_t count, size_t repeats);
int rotate_pointers(uintptr_t *words, const size_t *places, size_t count, size_t slot_bytes,
                    uintptr_t pool, size_t pool_bytes);

/* waiting.c. Errors of our own are negative, and MPI's positive. */
enum { GAVE_UP = -1, DISAGREED = -2, MAY_OVERFLOW = -3 };

typedef struct {
    /* Asked every so often in a long wait. The caller's deadline, signals and peers are its affair. */
    int (*should_give_up)(void *context, size_t awaited_rank, double seconds_waited);
    void *context;
    size_t spins;         /* before a wait first offers its core to others */
    double awake_seconds; /* before it sleeps */
} Patience; /* mirrored in comm/watch.py */

typedef struct {
    size_t polls;
    double start, waited, last_asked;
} Wait;
typedef enum { POLL_AGAIN, SLEEP, GIVE_UP } Next;

Next after_a_failed_poll(const Patience *patience, Wait *wait, size_t awaited_rank);
double now(void);
int wait_for_request(const Patience *patience, int (*mpi_test)(void *, int *, void *), void *request,
                     void *status, size_t peer);
int require_equal(const void *a, const void *b, size_t bytes, int error);

/* check.c. Arrays that repeat one period, the last time perhaps in part. */
typedef struct {
    uint64_t number, element, value; /* of the first mismatch; `number` is 0 until there is one */
} Mismatch;

int fill_periodic(char *to, size_t bytes, const char *period, size_t period_bytes);
int spoil(char *to, size_t count, size_t itemsize, size_t stride, const char *poison, size_t *phase);
int compare_periodic(const char *found, size_t count, const char *period, size_t period_count,
                     size_t itemsize, uint64_t tolerance, uint64_t number, Mismatch *first);

/* reduce.c. A kernel reduces `count` elements of every term, from `offset` bytes on, in one pass and
 * in order. With a `divisor` above 1 it gives their mean, even where their sum would overflow. `out`
 * may be a term, but must not overlap one otherwise. The orders of ops and dtypes are those of
 * comm/calls.py. */
typedef void (*Kernel)(const char *const *terms, size_t term_count, size_t offset, char *out,
                       size_t count, size_t divisor);
enum { SUM, PROD, MIN, MAX, AVG };
enum { DTYPE_COUNT = 8, HALF_COUNT = 2 }; /* the half dtypes come first */
enum { PORTABLE, AVX2, AVX512 };

int best_instruction_set(void);
Kernel kernel_for(int instruction_set, size_t dtype, size_t op);
size_t itemsize_of(size_t dtype);
int combine_pair(Kernel kernel, const char *a, const char *b, char *out, size_t count);
int divide_values(Kernel kernel, char *values, size_t count, size_t divisor);
int copy_bytes(void *to, const void *from, size_t bytes);
/* For MPI_Op_create: MPI has no half dtypes. */
typedef void (*UserFunction)(void *term, void *total, int *count, void *datatype);
UserFunction user_function(size_t dtype, size_t op);

/* wide.c. `limit` and `infinity` are the bits of two positive floats, and `found` is set to whether
 * any magnitude lies between them. */
int widen_values(size_t dtype, const void *values, void *wide, size_t count);
int means_of_wide_sums(size_t dtype, const void *sums, void *out, size_t count, size_t ranks);
int find_large_value(const void *values, size_t count, size_t itemsize, uint64_t limit, uint64_t infinity,
                     int64_t *found);

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
