"""The driver functions that we call, under CUDA's names and HIP's. Their arguments are the same."""

from typing import NamedTuple


class Symbols(NamedTuple):
    init: str
    error_string: str
    count_devices: str
    get_device: str
    device_name: str
    device_uuid: str
    device_address: str
    device_attribute: str | None  # None if its GPUs have no compute capability that NCCL goes by
    retain_context: str | None  # None if `set_current` takes the device itself
    set_current: str
    memory_info: str
    allocate: str
    free: str
    upload: str
    download: str
    create_stream: str
    query_stream: str
    destroy_stream: str
    begin_capture: str
    end_capture: str
    instantiate_graph: str
    destroy_capture: str
    launch_graph: str
    destroy_graph: str


CUDA = Symbols(
    init="cuInit",
    error_string="cuGetErrorString",
    count_devices="cuDeviceGetCount",
    get_device="cuDeviceGet",
    device_name="cuDeviceGetName",
    device_uuid="cuDeviceGetUuid_v2",
    device_address="cuDeviceGetPCIBusId",
    device_attribute="cuDeviceGetAttribute",
    retain_context="cuDevicePrimaryCtxRetain",
    set_current="cuCtxSetCurrent",
    memory_info="cuMemGetInfo_v2",
    allocate="cuMemAlloc_v2",
    free="cuMemFree_v2",
    upload="cuMemcpyHtoDAsync_v2",
    download="cuMemcpyDtoHAsync_v2",
    create_stream="cuStreamCreate",
    query_stream="cuStreamQuery",
    destroy_stream="cuStreamDestroy_v2",
    begin_capture="cuStreamBeginCapture_v2",
    end_capture="cuStreamEndCapture",
    instantiate_graph="cuGraphInstantiateWithFlags",
    destroy_capture="cuGraphDestroy",
    launch_graph="cuGraphLaunch",
    destroy_graph="cuGraphExecDestroy",
)
HIP = Symbols(
    init="hipInit",
    error_string="hipDrvGetErrorString",
    count_devices="hipGetDeviceCount",
    get_device="hipDeviceGet",
    device_name="hipDeviceGetName",
    device_uuid="hipDeviceGetUuid",
    device_address="hipDeviceGetPCIBusId",
    device_attribute=None,
    retain_context=None,
    set_current="hipSetDevice",
    memory_info="hipMemGetInfo",
    allocate="hipMalloc",
    free="hipFree",
    upload="hipMemcpyHtoDAsync",
    download="hipMemcpyDtoHAsync",
    create_stream="hipStreamCreateWithFlags",
    query_stream="hipStreamQuery",
    destroy_stream="hipStreamDestroy",
    begin_capture="hipStreamBeginCapture",
    end_capture="hipStreamEndCapture",
    instantiate_graph="hipGraphInstantiateWithFlags",
    destroy_capture="hipGraphDestroy",
    launch_graph="hipGraphLaunch",
    destroy_graph="hipGraphExecDestroy",
)
