/* HIP's names for the driver's functions, with the arguments of hip_runtime_api.h. */
#include <cuda.h>

#define SAME(hip, cuda, parameters, arguments) \
    int hip parameters { return cuda arguments; }

SAME(hipInit, cuInit, (unsigned flags), (flags))
SAME(hipDrvGetErrorString, cuGetErrorString, (int error, const char **text), (error, text))
SAME(hipGetDeviceCount, cuDeviceGetCount, (int *count), (count))
SAME(hipDeviceGet, cuDeviceGet, (int *device, int ordinal), (device, ordinal))
SAME(hipDeviceGetName, cuDeviceGetName, (char *name, int length, int device), (name, length, device))
SAME(hipDeviceGetUuid, cuDeviceGetUuid_v2, (CUuuid *uuid, int device), (uuid, device))
SAME(hipDeviceGetPCIBusId, cuDeviceGetPCIBusId, (char *id, int length, int device), (id, length, device))
SAME(hipMemGetInfo, cuMemGetInfo, (size_t *free, size_t *total), (free, total))
SAME(hipMalloc, cuMemAlloc, (CUdeviceptr *memory, size_t bytes), (memory, bytes))
SAME(hipFree, cuMemFree, (CUdeviceptr memory), (memory))
SAME(hipMemcpyHtoDAsync, cuMemcpyHtoDAsync, (CUdeviceptr to, void *from, size_t n, CUstream s), (to, from, n, s))
SAME(hipMemcpyDtoHAsync, cuMemcpyDtoHAsync, (void *to, CUdeviceptr from, size_t n, CUstream s), (to, from, n, s))
SAME(hipStreamCreateWithFlags, cuStreamCreate, (CUstream *stream, unsigned flags), (stream, flags))
SAME(hipStreamQuery, cuStreamQuery, (CUstream stream), (stream))
SAME(hipStreamDestroy, cuStreamDestroy, (CUstream stream), (stream))
SAME(hipStreamBeginCapture, cuStreamBeginCapture, (CUstream stream, int mode), (stream, mode))
SAME(hipStreamEndCapture, cuStreamEndCapture, (CUstream stream, CUgraph *graph), (stream, graph))
SAME(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags,
     (CUgraphExec *made, CUgraph graph, unsigned long long flags), (made, graph, flags))
SAME(hipGraphDestroy, cuGraphDestroy, (CUgraph graph), (graph))
SAME(hipGraphLaunch, cuGraphLaunch, (CUgraphExec graph, CUstream stream), (graph, stream))
SAME(hipGraphExecDestroy, cuGraphExecDestroy, (CUgraphExec graph), (graph))

int hipSetDevice(int device) {
    CUcontext context;
    int error = cuDevicePrimaryCtxRetain(&context, device);
    return error ? error : cuCtxSetCurrent(context);
}
