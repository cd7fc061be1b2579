"""The kernel's files of made-up GPU hosts."""

from allreduce_bench.devices import pci, vendors
from allreduce_bench.host import network

H100, MI300X = "NVIDIA H100 80GB HBM3", "AMD Instinct MI300X"


def kernel_paths(root):
    """Each of the product's paths into /sys, /proc and /dev, with its place under `root`."""
    names = {
        vendors: ("_NVIDIA_DRIVER", "_AMD_DRIVER", "_AMD_TOPOLOGY", "_DEVICE_FILES"),
        pci: ("_DEVICES",),
        network: ("_RDMA_DEVICES",),
    }
    return [(m, name, root / getattr(m, name).relative_to("/")) for m in names for name in names[m]]


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def pci_device(number, vendor, kind, **attributes):
    files = {"vendor": vendor, "class": kind, **attributes}
    return {f"sys/bus/pci/devices/0000:{number:x}a:00.0/{k}": v for k, v in files.items()}


def rdma_ports():
    port = {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)"}
    return {f"sys/class/infiniband/mlx5_{n}/ports/1/{k}": port[k] for n in range(8) for k in port}


def nvidia_host(count=8, model=H100):
    version = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.54.15  Release Build"
    files = {"proc/driver/nvidia/version": version, "dev/nvidiactl": "", **rdma_ports()}
    for number in range(count):
        files |= pci_device(number, "0x10de", "0x030200", local_cpulist="0-255")
        files[f"proc/driver/nvidia/gpus/0000:{number:x}a:00.0/information"] = f"Model: \t {model}"
        files[f"dev/nvidia{number}"] = ""
    return files


def amd_host(count=8):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    files = {"dev/kfd": "", "sys/module/amdgpu/version": "6.8.5", **rdma_ports()}
    files[f"{nodes}/0/properties"] = "cpu_cores_count 96\nsimd_count 0"
    for number in range(count):
        files |= pci_device(
            number, "0x1002", "0x120000", product_name=MI300X, current_link_width=16
        )
        location, minor = (16 * number + 10) << 8, 128 + 8 * number
        properties = f"simd_count 1216\nlocation_id {location}\ndomain 0\ndrm_render_minor {minor}"
        files |= {f"{nodes}/{number + 1}/properties": properties, f"dev/dri/renderD{minor}": ""}
    return files
