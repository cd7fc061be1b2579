/* The extension's shared declarations. module.c exports every code that Python needs. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* plan.c. A plan is an array of calls. A call is a function's address and its arguments, each one
 * machine word. That fits every function of MPI and NCCL that we use on 64-bit Linux, so neither's
 * header or library is needed here. A function that a plan calls returns 0 for success, as theirs do. */
enum { MAX_ARGUMENTS = 12 };
enum { ABORTED = -1, DISAGREED = -2, MAY_OVERFLOW = -3, COUNTS_DIFFER = -4 }; /* MPI's error codes are positive */
typedef struct {
    uintptr_t function, arguments[MAX_ARGUMENTS];
} PlanCall;

int run_plan(const PlanCall *calls, size_t count);
int repeat_plan(const PlanCall *calls, size_t count, size_t repeats);
int time_plan(const PlanCall *before, size_t before_count, const PlanCall *timed, size_t timed_count,
              const PlanCall *after, size_t after_count, size_t repeats, size_t steps, double *seconds);
int rotate_pointers(uintptr_t *words, const size_t *indices, size_t count, size_t slot_bytes,
                    uintptr_t pool, size_t pool_bytes);
int copy_bytes(void *to, const void *from, size_t bytes);
int require_equal(const void *a, const void *b, size_t bytes, int error);

/* wait_policy.c */
typedef struct {
    /* Called periodically in a long wait, to check the caller's deadline, signals and peers. */
    int (*should_abort)(void *context, size_t awaited_rank, double seconds_waited);
    void *context;
    size_t spins;         /* polls before a wait first yields its core */
    double awake_seconds; /* time before it sleeps */
} WaitPolicy; /* comm/waiting.py fills this in through ctypes */

typedef struct {
    size_t polls;
    double start, waited, last_checked;
} WaitState;
typedef enum { POLL_AGAIN, SLEEP, ABORT } WaitAction;

WaitAction next_wait_action(const WaitPolicy *policy, WaitState *wait, size_t awaited_rank);
double monotonic_seconds(void);
int wait_for_request(const WaitPolicy *policy, int (*mpi_test)(void *, int *, void *), void *request,
                     void *status, size_t peer);

/* stream.c. A status of the GPU's driver is added to DRIVER_ERROR, to tell it from NCCL's. */
enum { DRIVER_ERROR = 1 << 20 };
int wait_for_stream(int (*query)(void *), void *stream, int (*get_async_error)(void *, int *),
                    void *communicator, int (*was_interrupted)(void));
int launch_graph(int (*launch)(void *, void *), void *graph, void *stream);

/* compute.c */
int run_compute(const size_t *units, const size_t *polls, float *values, size_t count, size_t *position,
                const PlanCall *poll, size_t poll_count, double *seconds, size_t capacity, size_t *steps);

/* check.c. A periodic array repeats one block of values, and may end partway through it. */
typedef struct {
    uint64_t array_number, element, value; /* `array_number` is 0 until there is a mismatch */
} Mismatch;

int fill_periodic(char *to, size_t bytes, const char *period, size_t period_bytes);
int poison_elements(char *to, size_t count, size_t itemsize, size_t stride, const char *poison, size_t *phase);
int compare_periodic(const char *found, size_t count, const char *period, size_t period_count,
                     size_t itemsize, uint64_t tolerance, uint64_t array_number, Mismatch *first);

/* reduce.c. A kernel reduces `count` elements of every term, from `offset` bytes on, in one pass and
 * in order. With a `divisor` above 1 it gives their mean, even where their sum would overflow. `out`
 * may be one of the terms, but must not overlap one otherwise. */
typedef void (*Kernel)(const char *const *terms, size_t term_count, size_t offset, char *out,
                       size_t count, size_t divisor);
#define OPS SUM, PROD, MIN, MAX, AVG
enum { OPS };
enum { PORTABLE, AVX2, AVX512 };

int best_instruction_set(void);
Kernel kernel_for(int instruction_set, size_t dtype, size_t op);
size_t itemsize_of(size_t dtype);
int combine_pair(Kernel kernel, const char *a, const char *b, char *out, size_t count);
int divide_values(Kernel kernel, char *values, size_t count, size_t divisor);
typedef void (*UserFunction)(void *term, void *total, int *count, void *datatype);
UserFunction user_function(size_t dtype, size_t op);

/* wide.c */
int needs_wide_form(size_t dtype, size_t op);
size_t wide_dtype_of(size_t dtype);
size_t wide_itemsize_of(size_t dtype);
int widen_values(size_t dtype, const void *values, void *wide, size_t count);
int means_of_wide_sums(size_t dtype, const void *sums, void *out, size_t count, size_t ranks);
int find_large_value(const void *values, size_t count, size_t itemsize, uint64_t limit, uint64_t infinity,
                     int64_t *found);

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }
