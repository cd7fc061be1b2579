/* Prints, for each rank, what a program can see of the settings that it runs under:
 * how an all-reduce's work is shared out, and whether glibc maps a large block by itself.
 */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 6 << 16 };
static long elements_added;

static void add_and_count(void *from, void *to, int *length, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *length; i++)
        ((int *)to)[i] += ((int *)from)[i];
    elements_added += *length;
}

int main(int argc, char **argv) {
    static int values[COUNT];
    int rank;
    MPI_Op op;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Op_create(add_and_count, 1, &op);
    MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, op, MPI_COMM_WORLD);
    size_t mapped = mallinfo2().hblks;
    void *volatile block = malloc(64 << 20);
    printf("rank %d adds %.2f arrays, maps %d\n", rank, (double)elements_added / COUNT,
           mallinfo2().hblks > mapped);
    free(block);
    MPI_Finalize();
    return 0;
}
