/* Makes calls on ranks that are threads, for valgrind to count. Takes the ranks, the bytes (0 for a barrier),
 * the calls and the tree's parents. The last rank always arrives last, and so does the most work. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "dtypes.h"
#include "shm_group.h"

static size_t ranks, bytes, calls, part_bytes, *caches;
static long *parents;
static char *window;
static _Atomic size_t started;

static int never(void *context, size_t rank, double seconds) { return 0; }

__attribute__((noipa)) void counted_call(ShmGroup *group, char *values) {
    size_t code = bytes ? ALLREDUCE | DTYPE_float32 << DTYPE_SHIFT : BARRIER;
    if (shm_collective(group, code, values, values, bytes, 1, 0)) abort();
}

static void *live(void *number) {
    size_t rank = (size_t)number;
    WaitPolicy policy = {never};
    ShmGroup *group = calloc(1, shm_group_bytes(ranks));
    init_shm_group(group, &policy, window, part_bytes, rank, ranks, calloc(ranks, sizeof(Signature)), parents, caches);
    char *values = calloc(1, bytes + 1);
    for (size_t call = 0; call < calls; call++) {
        if (rank + 1 < ranks) started++;
        else do usleep(20000); while (started < (call + 1) * (ranks - 1));
        counted_call(group, values);
    }
    return NULL;
}

int main(int count, char **words) {
    ranks = atoi(words[1]), bytes = atoi(words[2]), calls = atoi(words[3]), part_bytes = window_part_bytes(ranks);
    window = memset(aligned_alloc(SPACING, ranks * part_bytes), 0, ranks * part_bytes);
    parents = calloc(2 * ranks, sizeof *parents), caches = calloc(ranks, sizeof *caches);
    for (size_t node = 0; node < 2 * ranks; node++) parents[node] = atol(words[4 + node]);
    pthread_t threads[ranks];
    for (size_t rank = 0; rank < ranks; rank++) pthread_create(threads + rank, NULL, live, (void *)rank);
    for (size_t rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
}
