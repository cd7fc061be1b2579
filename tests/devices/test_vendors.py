"""Finding GPUs from the kernel's files, and the defaults that follow."""

import pytest

from allreduce_bench.accept.command import Accept
from allreduce_bench.backends.base import Backend
from allreduce_bench.cases.case import Case, Workload
from allreduce_bench.cases.sizes import DEFAULT_SIZES, parse_sizes
from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.commands.links import Links
from allreduce_bench.devices import vendors
from allreduce_bench.devices.pci import PciDevice
from allreduce_bench.host.cores import choose_cores_near
from allreduce_bench.measure.gpu_sizes import extend_to_fit_gpus
from allreduce_bench.measure.links import survey
from allreduce_bench.units import GIB, MIB
from model_bench.command import Train
from tests.support.gpu_hosts import (
    H100,
    MI300X,
    amd_host,
    kernel_paths,
    nvidia_host,
    pci_device,
    write_files,
)
from tests.support.threads import on_threads, parsed


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for module, name, path in kernel_paths(tmp_path):
        monkeypatch.setattr(module, name, path)
    for name in vendors.AMD.visibility_variables:
        monkeypatch.delenv(name, raising=False)
    return lambda files: write_files(tmp_path, files)


@pytest.mark.parametrize(
    ("files", "has_gpu"),
    [
        (pci_device(0, "0x10de", "0x030200"), True),  # with no driver
        (pci_device(0, "0x1002", "0x120000"), True),
        ({"dev/kfd": ""}, True),
        (pci_device(0, "0x8086", "0x038000") | pci_device(1, "0x8086", "0x038000"), True),
        (pci_device(0, "0x10de", "0x068000"), False),  # an NVSwitch
        (pci_device(0, "0x1002", "0x030000"), False),  # an old server's console
        (pci_device(0, "0x8086", "0x120000"), False),  # a laptop's neural engine
    ],
)
def test_what_counts_as_a_gpu(kernel, files, has_gpu):
    kernel(files)
    assert vendors.has_gpu() == has_gpu


@pytest.mark.parametrize(
    ("files", "facts"),
    [
        (nvidia_host(), ("NVIDIA", "550.54.15", [H100] * 8)),
        (nvidia_host() | {"dev/kfd": ""}, ("NVIDIA", "550.54.15", [H100] * 8)),
        (amd_host(), ("AMD", "6.8.5", [MI300X] * 8)),
        (
            nvidia_host(1)
            | {"proc/driver/nvidia/version": "NVIDIA UNIX x86_64 Kernel Module  535.1.5  Tue Mar"},
            ("NVIDIA", "535.1.5", [H100]),
        ),
    ],
)
def test_the_vendor_its_driver_and_its_models(kernel, files, facts):
    kernel(files)
    vendor = vendors.own_vendor()
    assert (vendor.name, vendor.driver_version(), vendor.model_names()) == facts


@pytest.mark.parametrize(
    ("files", "variables", "ranks"),
    [
        (nvidia_host(), {}, 8),
        (amd_host(), {}, 8),
        (nvidia_host(), {"CUDA_VISIBLE_DEVICES": "4,5,6"}, 3),
        (amd_host(), {"ROCR_VISIBLE_DEVICES": "0,1,2,3"}, 4),
        (nvidia_host(), {"CUDA_VISIBLE_DEVICES": "-1"}, 2),
        (nvidia_host(1), {}, 2),
        ({}, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, 2),
    ],
)
def test_a_rank_for_each_gpu(kernel, monkeypatch, files, variables, ranks):
    kernel(files)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Measure(parsed(Measure, "")).default_ranks() == ranks


@pytest.mark.parametrize(
    ("job", "flags", "ranks"),
    [
        (Accept, "", 8),
        (Train, "", 8),
        (Links, "--backend nccl", 8),
        (Links, "", 2),
        (Train, "--no-cuda", 2),
        (Measure, "--backend mpi,cpu", 2),
    ],
)
def test_only_a_job_on_gpus_takes_a_rank_for_each(kernel, job, flags, ranks):
    kernel(nvidia_host())
    assert job(parsed(job, flags + " --out o" * (job is Accept))).default_ranks() == ranks


@pytest.mark.parametrize(("job", "flags"), [(Measure, "--backend nccl"), (Train, "")])
def test_one_gpu_gets_one_rank(kernel, job, flags):
    kernel(nvidia_host(1))
    assert job(parsed(job, flags)).default_ranks() == 1


def test_an_amd_gpus_lanes_are_those_of_its_slot(kernel):
    places = {
        "0000:00:01.0": ("0x8086", 4),
        "0000:01:00.0": ("0x1002", 8),
        "0000:02:00.0": ("0x1002", 16),
    }
    folder = kernel({"sys/bus/pci/devices/none/vendor": ""}) / "sys"
    listed = folder / "bus/pci/devices"
    for address, (vendor, lanes) in places.items():  # each one below the one before
        folder = write_files(folder / address, {"vendor": vendor, "current_link_width": lanes})
        (listed / address).symlink_to(folder)
    assert vendors.AMD.read_health("0000:02:00.0").pcie_lanes == 8


def test_a_rank_is_bound_near_its_gpu(kernel):
    kernel(pci_device(4, "0x10de", "0x030200", local_cpulist="56-111,168-223"))
    near, machine = PciDevice("0000:4a:00.0").near_cores(), set(range(224))
    assert len(near) == 112 and {56, 111, 168, 223} < near
    assert choose_cores_near(near, machine, machine) == near  # unbound
    assert choose_cores_near(near, set(range(56)), machine) == near  # on the other socket
    assert choose_cores_near(near, {60}, machine) == near  # with no core for NCCL's proxy
    assert choose_cores_near(near, set(range(56, 70)), machine) == set(range(56, 70))
    assert choose_cores_near(near, {0, 1}, {0, 1, 2, 3}) == {0, 1}  # The job has none near.
    assert choose_cores_near(set(), {0, 1}, machine) == {0, 1}


class WithRoom(Backend):
    prepare = None

    def max_gpu_bytes(self, world):
        return self.room


@pytest.mark.parametrize(
    ("room", "rotates", "largest"),
    [
        (74 * GIB, False, 8 * GIB),
        (14 * GIB, False, 4 * GIB),
        (30 * GIB, True, 4 * GIB),
        (0, False, 64 * MIB),
        (None, False, 64 * MIB),
    ],
)
def test_sizes_go_up_to_8_gib_or_what_fits(monkeypatch, room, rotates, largest):
    monkeypatch.setattr(WithRoom, "room", room, raising=False)
    name, sweep = (
        f"{__name__}:WithRoom",
        Workload(Case(rotates=rotates), parse_sizes(DEFAULT_SIZES)),
    )
    sizes = on_threads(2, lambda world: extend_to_fit_gpus(sweep, name, world).sizes)[0]
    assert sizes == parse_sizes(f"4:{largest}")
    for_links = on_threads(2, lambda world: survey._default_size(name, world))[0]
    assert for_links == (256 * MIB if room else 8 * MIB)
