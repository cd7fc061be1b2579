/* libcuda. A GPU's addresses cannot be read by the host, and each stream runs on a thread. */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stand_in.h"

static const uintptr_t ON_GPU = 1ul << 60; /* no such address exists on the host */

typedef struct Task {
    Work work;
    void *argument;
    int owns_argument;
    struct Task *next;
} Task;
struct CUgraph_st {
    Task *first, **end;
};
struct CUgraphExec_st {
    Task *first;
};
struct CUstream_st {
    pthread_t thread;
    pthread_cond_t has_work;
    struct CUgraph_st queue; /* a task stays in it until it is done */
    CUgraph capture;
    int is_closed;
};
struct CUevent_st {
    struct timespec time;
};
typedef struct Allocation {
    char *storage;
    size_t bytes;
    struct Allocation *next;
    int is_held;
} Allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Allocation *allocations;
static size_t allocated_bytes;
static int visible[64], visible_count = -1, live_graphs;
static __thread int current = -1;

#define REQUIRE(condition, error) \
    if (!(condition)) return error
#define REQUIRE_DEVICE(device) REQUIRE(0 <= device && device < visible_count, CUDA_ERROR_INVALID_DEVICE)
#define REQUIRE_CONTEXT() REQUIRE(current >= 0, CUDA_ERROR_INVALID_CONTEXT)

CUresult cuInit(unsigned flags) {
    int count = listed("STAND_IN_GPUS", "8", 0), found = 0;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (const char *at = list; at && *at; at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL) {
        if (atoi(at) < 0 || atoi(at) >= count) break;
        visible[found++] = atoi(at);
    }
    for (; !list && found < count; found++) visible[found] = found;
    REQUIRE(found, CUDA_ERROR_NO_DEVICE);
    visible_count = found;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "the stand-in refuses";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    REQUIRE(visible_count >= 0, CUDA_ERROR_NOT_INITIALIZED);
    *count = visible_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    REQUIRE_DEVICE(device);
    snprintf(name, length, "%s", setting("STAND_IN_MODEL", "Stand-in"));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    REQUIRE_DEVICE(device);
    *uuid = (CUuuid){.bytes[15] = visible[device]};
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *address, int length, CUdevice device) {
    REQUIRE_DEVICE(device);
    snprintf(address, length, "0000:%XA:00.0", visible[device]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    int capability = listed("STAND_IN_CAPABILITY", "90", 0);
    int is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    REQUIRE(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CUDA_ERROR_INVALID_VALUE);
    *value = is_major ? capability / 10 : capability % 10;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    REQUIRE_DEVICE(device);
    *context = (CUcontext)&visible[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    REQUIRE_DEVICE((int *)context - visible);
    current = *(int *)context;
    return CUDA_SUCCESS;
}

int stand_in_current_gpu(void) { return current; }

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total) {
    REQUIRE_CONTEXT();
    *total = listed("STAND_IN_MEMORY_MIB", "2048", 0) << 20;
    *free_bytes = *total - allocated_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *on_gpu, size_t bytes) {
    size_t free_bytes, total;
    REQUIRE(!cuMemGetInfo(&free_bytes, &total), CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(bytes, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(bytes <= free_bytes, CUDA_ERROR_OUT_OF_MEMORY);
    Allocation *made = malloc(sizeof *made);
    char *storage = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(storage, 0xA5, bytes < 65536 ? bytes : 65536);
    pthread_mutex_lock(&lock);
    *made = (Allocation){storage, bytes, allocations};
    allocations = made, allocated_bytes += bytes;
    pthread_mutex_unlock(&lock);
    *on_gpu = (uintptr_t)storage | ON_GPU;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr on_gpu) {
    pthread_mutex_lock(&lock);
    Allocation **at = &allocations;
    while (*at && ((uintptr_t)(*at)->storage | ON_GPU) != on_gpu) at = &(*at)->next;
    Allocation *found = *at && !(*at)->is_held ? *at : NULL;
    if (found) *at = found->next, allocated_bytes -= found->bytes;
    pthread_mutex_unlock(&lock);
    REQUIRE(found, CUDA_ERROR_INVALID_VALUE);
    munmap(found->storage, found->bytes);
    free(found);
    return CUDA_SUCCESS;
}

int stand_in_takes_host_memory; /* set by a test whose framework has no GPU to put its tensors on */

char *stand_in_storage(const void *on_gpu, size_t bytes) {
    if (stand_in_takes_host_memory && !((uintptr_t)on_gpu & ON_GPU)) return (char *)on_gpu;
    char *start = (char *)((uintptr_t)on_gpu ^ ON_GPU), *found = NULL;
    pthread_mutex_lock(&lock);
    for (Allocation *one = allocations; one && !found; one = one->next)
        if (one->storage <= start && start + bytes <= one->storage + one->bytes) found = start;
    pthread_mutex_unlock(&lock);
    return found;
}

void stand_in_hold_if_capturing(void *stream, const char *storage) {
    for (Allocation *one = allocations; one && ((CUstream)stream)->capture; one = one->next)
        one->is_held |= one->storage <= storage && storage < one->storage + one->bytes;
}

void stand_in_release_all(void) {
    for (Allocation *one = allocations; one; one = one->next) one->is_held = 0;
}

static void append(CUgraph list, Work work, void *argument, int owns_argument) {
    Task *task = malloc(sizeof *task);
    *task = (Task){work, argument, owns_argument, NULL};
    *list->end = task, list->end = &task->next;
}

static Task *free_task(Task *task) {
    Task *next = task->next;
    if (task->owns_argument) free(task->argument);
    free(task);
    return next;
}

static void *run_stream(void *argument) {
    CUstream stream = argument;
    pthread_mutex_lock(&lock);
    for (int was_idle = 1; !stream->is_closed; was_idle = !stream->queue.first) {
        while (!stream->queue.first && !stream->is_closed) pthread_cond_wait(&stream->has_work, &lock);
        Task *task = stream->queue.first;
        if (!task) break;
        pthread_mutex_unlock(&lock);
        if (was_idle) usleep(100); /* so that a caller who does not wait always looks too early */
        task->work(task->argument);
        pthread_mutex_lock(&lock);
        if (!(stream->queue.first = free_task(task))) stream->queue.end = &stream->queue.first;
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static int enqueue(CUstream stream, Work work, void *argument, int owns_argument) {
    pthread_mutex_lock(&lock);
    append(stream->capture ? stream->capture : &stream->queue, work, argument, owns_argument);
    pthread_cond_signal(&stream->has_work);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

int stand_in_enqueue(void *stream, Work work, void *argument) { return enqueue(stream, work, argument, 1); }

CUresult cuStreamCreate(CUstream *made, unsigned flags) {
    REQUIRE_CONTEXT();
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
    CUstream stream = *made = calloc(1, sizeof *stream);
    stream->queue.end = &stream->queue.first;
    pthread_cond_init(&stream->has_work, NULL);
    return pthread_create(&stream->thread, NULL, run_stream, stream) ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    REQUIRE(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return __atomic_load_n(&stream->queue.first, __ATOMIC_ACQUIRE) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    REQUIRE(!cuStreamQuery(stream), CUDA_ERROR_NOT_READY); /* work was left on it */
    pthread_mutex_lock(&lock);
    stream->is_closed = 1;
    pthread_cond_signal(&stream->has_work);
    pthread_mutex_unlock(&lock);
    pthread_join(stream->thread, NULL);
    free(stream);
    return CUDA_SUCCESS;
}

typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} Copy;
size_t stand_in_bytes_copied;

static void run_copy(void *argument) {
    Copy *copy = argument;
    memcpy(copy->to, copy->from, copy->bytes);
}

static CUresult enqueue_copy(CUstream stream, void *to, const void *from, size_t bytes) {
    REQUIRE(to && from, CUDA_ERROR_INVALID_VALUE);
    Copy *copy = malloc(sizeof *copy);
    *copy = (Copy){to, from, bytes};
    stand_in_bytes_copied += bytes;
    return enqueue(stream, run_copy, copy, 1);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return enqueue_copy(stream, stand_in_storage((void *)to, bytes), from, bytes);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return enqueue_copy(stream, to, stand_in_storage((void *)from, bytes), bytes);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    REQUIRE(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    CUgraph graph = calloc(1, sizeof *graph);
    graph->end = &graph->first, stream->capture = graph;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    REQUIRE(stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    *graph = stream->capture, stream->capture = NULL;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    *made = malloc(sizeof **made);
    (*made)->first = graph->first, graph->first = NULL, live_graphs++;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    free(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    for (Task *task = graph->first; task; task = task->next) enqueue(stream, task->work, task->argument, 0);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    while (graph->first) graph->first = free_task(graph->first);
    free(graph);
    live_graphs--;
    return CUDA_SUCCESS;
}

int stand_in_live_graphs(void) { return live_graphs; }

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return CUDA_SUCCESS;
}

static void record_time(void *event) { clock_gettime(CLOCK_MONOTONIC, &((CUevent)event)->time); }

CUresult cuEventRecord(CUevent event, CUstream stream) { return enqueue(stream, record_time, event, 0); }

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    *milliseconds = (end->time.tv_sec - start->time.tv_sec) * 1e3 + (end->time.tv_nsec - start->time.tv_nsec) / 1e6;
    return CUDA_SUCCESS;
}
