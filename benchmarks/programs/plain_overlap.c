/* How much of an MPI_Iallreduce hides behind fixed work, measured the plain C way.
 * Arguments are pairs of a size in bytes and a number of calls of MPI_Test. For each pair it prints
 * "plain size share" without those calls, and "tested size share" with them. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { STEPS = 15, VALUES = 4096 };
static volatile float values[VALUES];
static float *in, *out;

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Returns the slowest rank's seconds. With a count of 0 there is only the work. */
static double step(int count, long work, int tests) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    if (count) MPI_Iallreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request);
    for (int part = 0, is_done; part <= tests; part++) {
        if (part) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
        for (long i = 0; i < work / (tests + 1); i++) values[i % VALUES] = values[i % VALUES] * 0.5f + 1;
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

/* The medians of the call alone, the work alone, both, and both with calls of MPI_Test. */
static void time_all(int count, long work, int tests, double medians[4]) {
    double times[4][STEPS];
    for (int at = 0; at < STEPS; at++) {
        times[0][at] = step(count, 0, 0), times[1][at] = step(0, work, 0);
        times[2][at] = step(count, work, 0), times[3][at] = step(count, work, tests);
    }
    for (int kind = 0; kind < 4; kind++) {
        qsort(times[kind], STEPS, sizeof(double), ascending);
        medians[kind] = times[kind][STEPS / 2];
    }
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int argument = 1; argument + 1 < argc; argument += 2) {
        long size = atol(argv[argument]), work = size / 4, tests = atol(argv[argument + 1]);
        in = malloc(size), out = malloc(size);
        for (long i = 0; i < size / 4; i++) in[i] = out[i] = i % 100;
        double t[4];
        time_all(size / 4, work, tests, t);
        time_all(size / 4, work * t[0] / t[1], tests, t);
        for (int tested = 0; tested < 2 && rank == 0; tested++) {
            double share = (t[0] + t[1] - t[2 + tested]) / (t[0] < t[1] ? t[0] : t[1]);
            printf("%s %ld %g\n", tested ? "tested" : "plain", size, share < 0 ? 0 : share > 1 ? 1 : share);
        }
        free(in), free(out);
    }
    return MPI_Finalize();
}
