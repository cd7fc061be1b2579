/* libnccl. Every call says what it sends to each rank and what it receives from each, and the bytes
 * go through a shared file, a piece at a time. All ranks must take part in a group of sends. */
#include <cuda.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <nccl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "stand_in.h"

#ifndef VERSION
#define VERSION NCCL_VERSION_CODE
#endif
enum { MAX_RANKS = 16, PIECE = 1 << 18, NO_OP = -1 };

typedef struct {
    int arrived, generation;
    struct {
        int pid, gpu;
        char host[128];
        long signature;
        size_t bytes_to[MAX_RANKS];
    } ranks[MAX_RANKS];
    char pieces[MAX_RANKS][MAX_RANKS][PIECE]; /* by sender and receiver */
} Shared;

struct ncclComm {
    Shared *shared;
    int rank, size, gpu, registrations, spans_hosts, is_connected;
    volatile ncclResult_t error;
};

typedef struct {
    char *storage;
    size_t bytes;
} Part;
typedef struct {
    ncclComm_t comm;
    void *stream;
    long signature; /* equal on all ranks for calls that match */
    int datatype, op, may_be_dropped;
    Part to[MAX_RANKS], from[MAX_RANKS];
} Call;

static const char *network_name(void) { return setting("NCCL_NET", setting("STAND_IN_NETWORK", "IB")); }

static char last_warning[256];
static __thread Call group;
static __thread int is_grouping;

/* Like NCCL, it reads its variables once, when it first logs. */
static void say(const char *level, const char *format, ...) {
    static FILE *file;
    static int shows_info, shows_warnings;
    if (!file) {
        const char *asked = setting("NCCL_DEBUG", ""), *path = getenv("NCCL_DEBUG_FILE");
        shows_warnings = !strcasecmp(asked, "INFO") || !strcasecmp(asked, "WARN");
        shows_info = !strcasecmp(asked, "INFO") && strstr(setting("NCCL_DEBUG_SUBSYS", "INIT"), "INIT");
        if (!(shows_warnings && path && (file = fopen(path, "w")))) file = stdout;
        setlinebuf(file);
    }
    char line[sizeof last_warning];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (*level == 'W') strcpy(last_warning, line);
    if (*level == 'W' ? shows_warnings : shows_info) fprintf(file, "host:1:1 [0] NCCL %s %s\n", level, line);
}

#define REQUIRE(condition, error, ...) \
    if (!(condition)) return say("WARN", __VA_ARGS__), error

/* Returns 0 if the communicator has failed or been aborted instead. */
static int barrier(ncclComm_t comm) {
    Shared *shared = comm->shared;
    int generation = __atomic_load_n(&shared->generation, __ATOMIC_SEQ_CST);
    if (__atomic_add_fetch(&shared->arrived, 1, __ATOMIC_SEQ_CST) == comm->size) {
        __atomic_store_n(&shared->arrived, 0, __ATOMIC_SEQ_CST);
        __atomic_add_fetch(&shared->generation, 1, __ATOMIC_SEQ_CST);
        syscall(SYS_futex, &shared->generation, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
    while (!comm->error && __atomic_load_n(&shared->generation, __ATOMIC_SEQ_CST) == generation) {
        struct timespec a_while = {.tv_nsec = 100000000};
        if (!syscall(SYS_futex, &shared->generation, FUTEX_WAIT, generation, &a_while, NULL, 0)) continue;
        for (int rank = 0; rank < comm->size && shared->generation == generation; rank++)
            if (shared->ranks[rank].pid < 0 || (shared->ranks[rank].pid && kill(shared->ranks[rank].pid, 0)))
                say("WARN", "Connection closed by remote peer %d", rank), comm->error = ncclRemoteError;
    }
    return !comm->error;
}

static long calls; /* since the newest communicator was made */

static int is_dropped(void) {
    calls++;
    return listed("STAND_IN_DROP", "0", 0) <= calls && calls <= listed("STAND_IN_DROP", "0", 1);
}

static size_t piece_of(Part part, size_t at) {
    return part.bytes <= at ? 0 : part.bytes - at < PIECE ? part.bytes - at : PIECE;
}

static void run_call(void *argument) {
    Call *call = argument;
    ncclComm_t comm = call->comm;
    Shared *shared = comm->shared;
    if (comm->error || (call->may_be_dropped && is_dropped())) return;
    shared->ranks[comm->rank].signature = call->signature;
    for (int peer = 0; peer < comm->size; peer++) shared->ranks[comm->rank].bytes_to[peer] = call->to[peer].bytes;
    size_t longest = 1, itemsize = size_of(call->datatype);
    for (size_t at = 0; at < longest; at += PIECE) {
        for (int peer = 0; peer < comm->size; peer++)
            memcpy(shared->pieces[comm->rank][peer], call->to[peer].storage + at, piece_of(call->to[peer], at));
        if (!barrier(comm)) return;
        for (int peer = 0; peer < comm->size; peer++) {
            size_t *sent = shared->ranks[peer].bytes_to, bytes = piece_of(call->from[peer], at);
            if (shared->ranks[peer].signature != call->signature || sent[comm->rank] != call->from[peer].bytes) {
                say("WARN", "Ranks %d and %d made different calls", peer, comm->rank);
                comm->error = ncclInvalidUsage;
                return;
            }
            for (int other = 0; other < comm->size; other++) longest = sent[other] > longest ? sent[other] : longest;
            char *result = call->from[peer].storage + at, *piece = shared->pieces[peer][comm->rank];
            if (call->op == NO_OP || peer == 0) memcpy(result, piece, bytes);
            else combine(call->datatype, call->op, result, piece, bytes / itemsize);
            if (call->op == ncclAvg && peer == comm->size - 1)
                divide(call->datatype, result, bytes / itemsize, comm->size);
        }
        if (!barrier(comm)) return;
    }
}

static ncclResult_t enqueue(Call *call) {
    ncclComm_t comm = call->comm;
    if (!comm->is_connected++ && comm->size > 1) {
        const char *network = network_name(), *direct = strcmp(network, "Socket") ? "/GDRDMA" : "";
        if (comm->spans_hosts) say("INFO", "Channel 00/0 : 0[0] -> 1[0] [send] via NET/%s/0%s", network, direct);
        else say("INFO", "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM");
    }
    for (int peer = 0; peer < comm->size; peer++) stand_in_hold_if_capturing(call->stream, call->to[peer].storage);
    stand_in_enqueue(call->stream, run_call, memcpy(malloc(sizeof *call), call, sizeof *call));
    return ncclSuccess;
}

static ncclResult_t check_arguments(ncclComm_t comm, void *stream, int datatype, int op, int peer) {
    REQUIRE(comm && stream, ncclInvalidArgument, "comm or stream argument is NULL");
    REQUIRE(stand_in_current_gpu() == comm->gpu, ncclUnhandledCudaError, "another GPU is current");
    REQUIRE(size_of(datatype), ncclInvalidArgument, "invalid type %d", datatype);
    REQUIRE(op >= NO_OP && op < ncclNumOps, ncclInvalidArgument, "invalid reduction operation %d", op);
    REQUIRE(0 <= peer && peer < comm->size, ncclInvalidArgument, "invalid root %d", peer);
    int is_fp8 = datatype == ncclFloat8e4m3 || datatype == ncclFloat8e5m2;
    REQUIRE(!is_fp8 || VERSION >= 22400, ncclInvalidArgument, "invalid type %d", datatype);
    REQUIRE(!is_fp8 || op == NO_OP || listed("STAND_IN_CAPABILITY", "90", 0) >= 90, ncclInvalidArgument,
            "FP8 reduction support begins with sm90 capable devices.");
    int is_wide_float = datatype == ncclFloat32 || datatype == ncclFloat64;
    int nvls_has_it = size_of(datatype) > 1 && (op == ncclSum || (!is_wide_float && (op == ncclMin || op == ncclMax)));
    REQUIRE(op == NO_OP || nvls_has_it || strcmp(setting("NCCL_ALGO", ""), "NVLS"), ncclInvalidUsage,
            "No algorithm/protocol available with NCCL_ALGO=NVLS for datatype %d", datatype);
    return ncclSuccess;
}

typedef enum { SAME, CHUNKS } Layout; /* whether each peer has the whole buffer, or a chunk of its own */
enum { ALL = -1 };

/* Enqueues a collective in which `senders` send `count` elements to `receivers`. */
static ncclResult_t collective(const void *source, Layout sent, int senders, void *result, Layout received,
                               int receivers, size_t count, int datatype, int op, ncclComm_t comm, void *stream) {
    int root = senders != ALL ? senders : receivers != ALL ? receivers : 0;
    ncclResult_t error = check_arguments(comm, stream, datatype, op, root);
    if (error) return error;
    long signature = (((((long)count * 16 + datatype) * 8 + op) * 32 + senders) * 32 + receivers) * 4 + 2 * sent + received;
    Call call = {comm, stream, signature, datatype, op, .may_be_dropped = count > 1};
    size_t bytes = count * size_of(datatype);
    int sends = senders == ALL || senders == comm->rank, receives = receivers == ALL || receivers == comm->rank;
    for (int peer = 0; peer < comm->size; peer++) {
        if (sends && (receivers == ALL || receivers == peer)) {
            call.to[peer] = (Part){stand_in_storage((char *)source + sent * peer * bytes, bytes), bytes};
            REQUIRE(call.to[peer].storage, ncclInvalidArgument, "sendbuff is not in GPU memory");
        }
        if (receives && (senders == ALL || senders == peer)) {
            call.from[peer] = (Part){stand_in_storage((char *)result + received * peer * bytes, bytes), bytes};
            REQUIRE(call.from[peer].storage, ncclInvalidArgument, "recvbuff is not in GPU memory");
        }
    }
    return enqueue(&call);
}

#define BUFFERS const void *source, void *result, size_t count, ncclDataType_t datatype
#define WHERE ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, WHERE) {
    return collective(source, SAME, ALL, result, SAME, ALL, count, datatype, op, comm, stream);
}

ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, WHERE) {
    return collective(source, SAME, ALL, result, SAME, root, count, datatype, op, comm, stream);
}

ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, WHERE) {
    return collective(source, CHUNKS, ALL, result, SAME, ALL, count, datatype, op, comm, stream);
}

ncclResult_t ncclBroadcast(BUFFERS, int root, WHERE) {
    return collective(source, SAME, root, result, SAME, ALL, count, datatype, NO_OP, comm, stream);
}

ncclResult_t ncclAllGather(BUFFERS, WHERE) {
    return collective(source, SAME, ALL, result, CHUNKS, ALL, count, datatype, NO_OP, comm, stream);
}

#if VERSION >= 22800 || defined RCCL
#ifdef RCCL
#define ncclAlltoAll ncclAllToAll
#endif
ncclResult_t ncclAlltoAll(BUFFERS, WHERE) {
    REQUIRE(source != result, ncclInvalidArgument, "alltoall does not work in place");
    return collective(source, CHUNKS, ALL, result, CHUNKS, ALL, count, datatype, NO_OP, comm, stream);
}

ncclResult_t ncclGather(BUFFERS, int root, WHERE) {
    return collective(source, SAME, ALL, result, CHUNKS, root, count, datatype, NO_OP, comm, stream);
}

ncclResult_t ncclScatter(BUFFERS, int root, WHERE) {
    return collective(source, CHUNKS, root, result, SAME, ALL, count, datatype, NO_OP, comm, stream);
}
#endif

ncclResult_t ncclGroupStart(void) {
    group = (Call){.op = NO_OP, .may_be_dropped = 1}, is_grouping = 1;
    return ncclSuccess;
}

static ncclResult_t transfer(Part *parts, const void *buffer, size_t count, int datatype, int peer, WHERE) {
    REQUIRE(is_grouping, ncclInvalidUsage, "a send and a receive outside a group wait for each other");
    ncclResult_t error = check_arguments(comm, stream, datatype, NO_OP, peer);
    if (error) return error;
    group.comm = comm, group.stream = stream, group.datatype = datatype;
    parts[peer] = (Part){stand_in_storage(buffer, count * size_of(datatype)), count * size_of(datatype)};
    REQUIRE(parts[peer].storage, ncclInvalidArgument, "the buffer is not in GPU memory");
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *source, size_t count, ncclDataType_t datatype, int peer, WHERE) {
    return transfer(group.to, source, count, datatype, peer, comm, stream);
}

ncclResult_t ncclRecv(void *result, size_t count, ncclDataType_t datatype, int peer, WHERE) {
    return transfer(group.from, result, count, datatype, peer, comm, stream);
}

ncclResult_t ncclGroupEnd(void) {
    REQUIRE(is_grouping, ncclInvalidUsage, "ncclGroupEnd: not in a group call.");
    is_grouping = 0;
    return group.comm ? enqueue(&group) : ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) { return *version = VERSION, ncclSuccess; }

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "remote process exited or there was a network error" : "invalid usage";
}

const char *ncclGetLastError(ncclComm_t comm) { return last_warning; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return *error = comm->error, ncclSuccess; }

/* The id is the file's path, put at its end so that an id that is cut short does not work. */
static char *path_in(ncclUniqueId *id) { return id->internal + NCCL_UNIQUE_ID_BYTES - 32; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = (ncclUniqueId){0};
    int file = mkstemp(strcpy(path_in(id), "/tmp/stand-in-nccl-XXXXXX"));
    REQUIRE(file >= 0 && !ftruncate(file, sizeof(Shared)), ncclSystemError, "cannot make a file");
    return close(file), ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    REQUIRE(0 <= rank && rank < size && size <= MAX_RANKS, ncclInvalidArgument, "Invalid rank requested");
    REQUIRE(stand_in_current_gpu() >= 0, ncclUnhandledCudaError, "no GPU is current");
    int file = open(path_in(&id), O_RDWR);
    REQUIRE(file >= 0, ncclSystemError, "the unique id is wrong");
    Shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    ncclComm_t comm = *made = malloc(sizeof *comm);
    calls = 0;
    *comm = (struct ncclComm){shared, rank, size, stand_in_current_gpu()};
    char *host = shared->ranks[rank].host;
    gethostname(host, sizeof shared->ranks[rank].host);
    if (getenv("NCCL_HOSTID")) strcpy(host, getenv("NCCL_HOSTID"));
    shared->ranks[rank].pid = getpid(), shared->ranks[rank].gpu = comm->gpu;
    int have_all_joined = barrier(comm);
    unlink(path_in(&id));
    if (!have_all_joined) return comm->error;
    for (int peer = 0; peer < size; peer++) {
        int is_apart = strcmp(shared->ranks[peer].host, host) != 0;
        comm->spans_hosts |= is_apart;
        REQUIRE(peer == rank || is_apart || shared->ranks[peer].gpu != comm->gpu, ncclInvalidUsage,
                "Duplicate GPU detected : rank %d and rank %d", rank, peer);
    }
    say("INFO", "Using network %s", network_name());
    say("INFO", "24 coll channels, 0 collnet channels, %d nvls channels", size > 2 && !comm->spans_hosts ? 16 : 0);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    say("WARN", "Aborting");
    comm->error = ncclInternalError, comm->shared->ranks[comm->rank].pid = -1;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    REQUIRE(!stand_in_live_graphs(), ncclInvalidUsage, "NCCL would wait for ever for a graph to be destroyed");
    REQUIRE(!comm->registrations, ncclInvalidUsage, "a buffer is still registered");
    stand_in_release_all();
    munmap(comm->shared, sizeof *comm->shared);
    free(comm);
    return ncclSuccess;
}

static void *newest_from_nccl; /* Only this memory can be registered in full. */

ncclResult_t ncclMemAlloc(void **memory, size_t bytes) {
    REQUIRE(!cuMemAlloc((CUdeviceptr *)memory, bytes), ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
    return newest_from_nccl = *memory, ncclSuccess;
}

ncclResult_t ncclMemFree(void *memory) { return cuMemFree((CUdeviceptr)memory) ? ncclUnhandledCudaError : ncclSuccess; }

ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buffer, size_t bytes, void **handle) {
    REQUIRE(buffer == newest_from_nccl && stand_in_storage(buffer, bytes), ncclInvalidArgument,
            "the buffer is not from ncclMemAlloc");
    *handle = getenv("STAND_IN_DECLINE") ? NULL : buffer;
    comm->registrations += *handle != NULL;
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle) {
    REQUIRE(stand_in_storage(handle, 1), ncclInvalidUsage, "the buffer was freed before it was deregistered");
    return comm->registrations--, ncclSuccess;
}

#if VERSION >= 22700
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags) {
    REQUIRE(flags == NCCL_WIN_COLL_SYMMETRIC, ncclInvalidArgument, "the window is not symmetric");
    if (!barrier(comm)) return comm->error; /* it is collective */
    return ncclCommRegister(comm, buffer, bytes, (void **)window);
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) { return ncclCommDeregister(comm, window); }
#endif
