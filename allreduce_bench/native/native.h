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
int wait_asleep(int (*mpi_test)(void *, int *, void *), void *request, void *status);

/* check.c. Arrays that repeat one period, the last time perhaps in part. */
typedef struct {
    uint64_t number, element, value; /* of the first mismatch; `number` is 0 until there is one */
} Mismatch;

int fill_periodic(char *to, size_t bytes, const char *period, size_t period_bytes);
int spoil(char *to, size_t count, size_t itemsize, size_t stride, const char *poison, size_t *phase);
int compare_periodic(const char *found, size_t count, const char *period, size_t period_count,
                     size_t itemsize, uint64_t tolerance, uint64_t number, Mismatch *first);

/* reduce.c. `out` may be `a` or `b`, but must not overlap them otherwise. */
typedef int (*Combine)(const void *a, const void *b, void *out, size_t count);
typedef int (*Divide)(void *values, size_t count, size_t divisor);
enum { SUM, PROD, MIN, MAX, OP_COUNT };
typedef struct {
    const char *dtype;
    Combine combine[OP_COUNT];
    Divide divide;
} Kernels;
enum { DTYPE_COUNT = 8, HALF_COUNT = 2 }; /* the half dtypes come first */

extern const Kernels portable_kernels[DTYPE_COUNT];
const Kernels *best_kernels(void);
/* For MPI_Op_create: MPI has no half dtypes. */
typedef void (*UserFunction)(void *term, void *total, int *count, void *datatype);
UserFunction user_function(size_t dtype, size_t op);
int copy_bytes(void *to, const void *from, size_t bytes);

/* shm.c. Both structures are mirrored in backends/cpu/shm_native.py. */
typedef struct {
    char *window;
    size_t rank, size, piece_bytes, spins;
    uint64_t barriers, exchanges, pieces; /* how many of each this rank has been through */
} Team;
typedef struct {
    Combine combine;
    Divide divide; /* NULL unless averaging */
    size_t itemsize, streaming;
} Reduction;

size_t shm_window_bytes(size_t ranks, size_t piece_bytes);
int shm_allreduce(Team *team, const Reduction *how, const char *in, char *out, size_t bytes);
int shm_allreduce_resident(Team *team, const Reduction *how, const char *first_in, char *first_out,
                           size_t stride, size_t bytes);
int shm_broadcast(Team *team, char *data, size_t bytes);
