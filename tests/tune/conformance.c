/* Legal MPI calls of the kinds that a benchmark never makes, each with its result checked.
 *
 *     conformance builtin|any COLLECTIVE...
 *
 * With `builtin`, the program keeps the promise of `tune --builtin-ops-only`. With `any`, it also
 * reduces with a non-commutative operation, and its ranks pass different datatypes. Either way it
 * makes its calls in place and out of place, with odd and zero counts, from the first and the last
 * root, and on sub-communicators of every size. Arguments that MPI must ignore hold rubbish.
 *
 * It prints a line that starts with WRONG and exits 1 at the first wrong result, or prints RIGHT.
 */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t word;

/* How a rank describes `count` words. All three have the same type signature. */
enum form { WORDS, ONE_BLOCK, EVERY_OTHER_WORD, FORMS };

typedef struct {
    word *data;
    int count; /* of `type`, in one chunk */
    MPI_Datatype type;
    long words, stride; /* a chunk's words, and the distance from one to the next */
} buffer;

#ifndef LARGEST_COUNT
#define LARGEST_COUNT 70001 /* several segments of a pipelined algorithm */
#endif
static const long COUNTS[] = {0, 1, 3, 257, 4099, LARGEST_COUNT};
static const word UNTOUCHED = 0x5555555555555555;

static MPI_Comm comm;
static int rank, size, root, in_place, is_unusual;
static long count;
static const char *collective;
static MPI_Op composition;

static word input(int of_rank, long index) {
    word mixed = (of_rank + 1) * 0x9E3779B97F4A7C15 + index * 0xBF58476D1CE4E5B9;
    return ((mixed ^ mixed >> 29) >> 4) | 1ULL << 32; /* eight of them add up without overflow */
}

/* A word stands for the map x -> ax + b. Composing maps is associative, but not commutative. */
static word compose(word first, word second) {
    uint32_t a = first >> 32, b = first, c = second >> 32, d = second;
    return (word)(a * c) << 32 | (uint32_t)(b * c + d);
}

static void compose_all(void *first, void *second, int *length, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *length; i++)
        ((word *)second)[i] = compose(((word *)first)[i], ((word *)second)[i]);
}

static word reduced(long index) {
    word total = input(0, index);
    for (int other = 1; other < size; other++)
        total = is_unusual ? compose(total, input(other, index)) : total + input(other, index);
    return total;
}

static buffer make_buffer(enum form form, long words, int chunks) {
    buffer made = {NULL, (int)words, MPI_UINT64_T, words, form == EVERY_OTHER_WORD ? 2 : 1};
    long length = words * chunks * made.stride + 1;
    made.data = malloc(length * sizeof(word));
    for (long i = 0; i < length; i++)
        made.data[i] = UNTOUCHED;
    /* An empty block is left out: beside a count of 0, it breaks the libraries' own defaults. */
    if (form == ONE_BLOCK && words) {
        MPI_Type_contiguous((int)words, MPI_UINT64_T, &made.type);
        made.count = 1;
    } else if (form == EVERY_OTHER_WORD) {
        MPI_Type_create_resized(MPI_UINT64_T, 0, 2 * sizeof(word), &made.type);
    }
    if (made.type != MPI_UINT64_T)
        MPI_Type_commit(&made.type);
    return made;
}

static void free_buffer(buffer *old) {
    if (old->type != MPI_UINT64_T)
        MPI_Type_free(&old->type);
    free(old->data);
}

static word *at(buffer *in, int chunk, long index) {
    return &in->data[(chunk * in->words + index) * in->stride];
}

static void fill(buffer *in, int chunk, int of_rank, long first_index) {
    for (long i = 0; i < in->words; i++)
        *at(in, chunk, i) = input(of_rank, first_index + i);
}

static void require(int is_right) {
    if (is_right)
        return;
    printf("WRONG %s on rank %d of %d: %ld words, root %d, in place %d, unusual %d\n", collective,
           rank, size, count, root, in_place, is_unusual);
    fflush(stdout);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void expect(buffer *in, int chunk, int of_rank, long first_index) {
    for (long i = 0; i < in->words; i++) {
        require(*at(in, chunk, i) == input(of_rank, first_index + i));
        require(in->stride == 1 || at(in, chunk, i)[1] == UNTOUCHED);
    }
}

static int is(const char *name) { return !strcmp(collective, name); }

static void check_reduction(void) {
    int is_scattered = is("reduce_scatter"), receives = !is("reduce") || rank == root;
    int chunks = is_scattered ? size : 1, uses_one_buffer = in_place && receives;
    long words = is_scattered && count > size ? count / size : count;
    buffer send = make_buffer(WORDS, words * chunks, 1), receive = make_buffer(WORDS, words, chunks);
    MPI_Op op = is_unusual ? composition : MPI_SUM;
    fill(&send, 0, rank, 0);
    if (uses_one_buffer)
        memcpy(receive.data, send.data, send.words * sizeof(word));
    void *from = uses_one_buffer ? MPI_IN_PLACE : send.data, *to = receives ? receive.data : NULL;
    if (is("allreduce"))
        MPI_Allreduce(from, to, receive.count, MPI_UINT64_T, op, comm);
    else if (is_scattered)
        MPI_Reduce_scatter_block(from, to, receive.count, MPI_UINT64_T, op, comm);
    else
        MPI_Reduce(from, to, receive.count, MPI_UINT64_T, op, root, comm);
    for (long i = 0; receives && i < words; i++)
        require(receive.data[i] == reduced(is_scattered ? rank * words + i : i));
    require(receive.data[words * chunks] == UNTOUCHED);
    expect(&send, 0, rank, 0);
    free_buffer(&send);
    free_buffer(&receive);
}

static void check_broadcast(enum form form) {
    buffer only = make_buffer(form, count, 1);
    if (rank == root)
        fill(&only, 0, root, 0);
    MPI_Bcast(only.data, only.count, only.type, root, comm);
    expect(&only, 0, root, 0);
    free_buffer(&only);
}

/* An allgather, gather, scatter or alltoall. `all` has a chunk for each rank. */
static void check_chunks(enum form own_form, enum form all_form) {
    long words = count > size ? count / size : count;
    int has_all = is("allgather") || is("alltoall") || rank == root;
    int uses_one_buffer = in_place && has_all;
    buffer own = make_buffer(own_form, words, is("alltoall") ? size : 1);
    buffer all = make_buffer(all_form, words, size);
    buffer rubbish = {NULL, rank * 1000003, MPI_DATATYPE_NULL, 0, 0};
    buffer a = uses_one_buffer ? rubbish : own, b = has_all ? all : rubbish;
    void *own_data = uses_one_buffer ? MPI_IN_PLACE : own.data;
    if (is("scatter")) {
        for (int other = 0; other < size; other++)
            fill(&all, other, other, 0);
        MPI_Scatter(b.data, b.count, b.type, own_data, a.count, a.type, root, comm);
        expect(uses_one_buffer ? &all : &own, uses_one_buffer ? rank : 0, rank, 0);
    } else if (is("alltoall")) {
        for (int other = 0; other < size; other++)
            fill(uses_one_buffer ? &all : &own, other, rank, other * words);
        MPI_Alltoall(own_data, a.count, a.type, b.data, b.count, b.type, comm);
        for (int other = 0; other < size; other++)
            expect(&all, other, other, rank * words);
    } else {
        fill(uses_one_buffer ? &all : &own, uses_one_buffer ? rank : 0, rank, 0);
        if (is("gather"))
            MPI_Gather(own_data, a.count, a.type, b.data, b.count, b.type, root, comm);
        else
            MPI_Allgather(own_data, a.count, a.type, b.data, b.count, b.type, comm);
        for (int other = 0; has_all && other < size; other++)
            expect(&all, other, other, 0);
    }
    free_buffer(&own);
    free_buffer(&all);
}

/* The root stays out of the barrier for a while, and sees that nobody has left it. */
static void check_barrier(void) {
    int has_left = 0;
    for (double end = MPI_Wtime() + 0.01; rank == root && !has_left && MPI_Wtime() < end;)
        MPI_Iprobe(MPI_ANY_SOURCE, 0, comm, &has_left, MPI_STATUS_IGNORE);
    require(!has_left);
    MPI_Barrier(comm);
    if (rank != root)
        MPI_Send(NULL, 0, MPI_BYTE, root, 0, comm);
    for (int other = 1; rank == root && other < size; other++)
        MPI_Recv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 0, comm, MPI_STATUS_IGNORE);
    MPI_Barrier(comm);
}

static void check_one_call(void) {
    enum form shared = in_place ? EVERY_OTHER_WORD : WORDS;
    enum form first = is_unusual ? (enum form)((rank + in_place) % FORMS) : shared;
    enum form second = is_unusual ? (enum form)((rank + 1) % FORMS) : shared;
    if (strstr(collective, "reduce"))
        check_reduction();
    else if (is("broadcast"))
        check_broadcast(first);
    else if (is("barrier") && count == 0 && !is_unusual)
        check_barrier();
    else if (!is("barrier"))
        check_chunks(first, second);
}

static void check_communicator(int may_be_unusual) {
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    for (is_unusual = 0; is_unusual <= may_be_unusual; is_unusual++)
        for (size_t place = 0; place < sizeof COUNTS / sizeof *COUNTS; place++)
            for (in_place = 0; in_place < 2; in_place++) {
                count = COUNTS[place];
                root = (in_place + place) % 2 ? size - 1 : 0;
                check_one_call();
            }
}

int main(int argc, char **argv) {
    int world_rank, world_size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    MPI_Op_create(compose_all, 0, &composition);
    for (int apart = 0; apart <= world_size / 2; apart++) {
        /* Even ranks go first in a sub-communicator, so that a host's ranks are not neighbours. */
        int key = apart ? world_rank % 2 * world_size + world_rank : world_rank;
        MPI_Comm_split(MPI_COMM_WORLD, world_rank < apart, key, &comm);
        for (int argument = 2; argument < argc; argument++) {
            collective = argv[argument];
            check_communicator(!strcmp(argv[1], "any"));
        }
        MPI_Comm_free(&comm);
    }
    MPI_Op_free(&composition);
    MPI_Barrier(MPI_COMM_WORLD);
    if (world_rank == 0)
        puts("RIGHT");
    MPI_Finalize();
    return 0;
}
