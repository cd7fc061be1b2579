/* MPI_Allreduce timed the plain C way: the reference for the mpi backend.
 * Arguments are sizes in bytes. Prints "size median_us" for each, where a step's time is the
 * slowest rank's and an untimed barrier comes before each step. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

enum { MAX_STEPS = 20000, MIN_STEPS = 7 };
static const double BUDGET_US = 50e3;

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Not malloc: sharing a heap with Open MPI's scratch buffer makes single sizes up to 2 times slower. */
static float *fresh_pages(long size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) MPI_Abort(MPI_COMM_WORLD, 1);
    return pages;
}

static double median_step(const float *in, float *out, int count, int steps) {
    static double times[MAX_STEPS];
    for (int step = 0; step < steps; step++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = now_us();
        MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        times[step] = now_us() - start;
    }
    MPI_Allreduce(MPI_IN_PLACE, times, steps, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(times, steps, sizeof *times, ascending);
    return times[steps / 2];
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int argument = 1; argument < argc; argument++) {
        long size = atol(argv[argument]);
        int count = size / sizeof(float);
        float *in = fresh_pages(size), *out = fresh_pages(size);
        for (int i = 0; i < count; i++) in[i] = rank + i % 100, out[i] = 0;
        double steps = BUDGET_US / median_step(in, out, count, size < 65536 ? 200 : 3);
        steps = steps < MIN_STEPS ? MIN_STEPS : steps > MAX_STEPS ? MAX_STEPS : steps;
        double median = median_step(in, out, count, steps);
        if (rank == 0) printf("%ld %g\n", size, median);
        munmap(in, size);
        munmap(out, size);
    }
    return MPI_Finalize();
}
