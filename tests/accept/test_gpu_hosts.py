"""`accept` on GPU hosts: each verdict from made-up facts, and whole runs on the stand-in."""

import json
from dataclasses import replace

import pytest

from allreduce_bench.accept.gpus import GpuHost, gpu_findings
from allreduce_bench.accept.marks import GpuState, nvlink_gb_s, published_mark
from allreduce_bench.devices.health import SWITCH, GpuHealth
from allreduce_bench.units import GIB
from tests.support.gpu_hosts import H100, MI300X, amd_host, nvidia_host, write_files
from tests.support.running import STAND_IN_GPU, hiding, read_rows, run


def gpus(model=H100, count=8, capability=(9, 0), links=lambda gpu: [SWITCH] * 18):
    return [
        GpuState(model, f"gpu{n}", capability, GpuHealth(16, tuple(links(n)))) for n in range(count)
    ]


def host(name="a", busbw=480.0, own=None, network="IB", has_rdma_ports=True, size=16 * GIB):
    return GpuHost(name, own or gpus(), has_rdma_ports, network, busbw, size)


def with_health(index, **changes):
    own = gpus()
    own[index] = own[index]._replace(health=replace(own[index].health, **changes))
    return own


def bridged(gpu):
    return [f"gpu{gpu ^ 1}"] * 12


def cube_mesh(gpu):
    return [f"gpu{gpu ^ step}" for step in (1, 2, 3, 3, 4, 4)]


@pytest.mark.parametrize(
    ("own", "rate"),
    [
        (gpus(), 370.8),
        (gpus(count=2), 370.8),
        (gpus(capability=(10, 0)), 721.8),
        (gpus(capability=(7, 0), links=cube_mesh), 120),
        (gpus(capability=(7, 0), links=cube_mesh)[:2], 20),  # Only their own link counts.
        (gpus(count=2, capability=(8, 0), links=bridged), 240),
        (gpus("NVIDIA A100 80GB PCIe", 4, (8, 0), bridged), None),
        (gpus(links=lambda gpu: []), 370.8),  # The model has them, whatever NVML shows.
        (gpus("NVIDIA L40S", links=lambda gpu: []), None),
        (gpus("NVIDIA H800", links=lambda gpu: [""] * 8), None),
        (gpus(capability=(99, 0)), None),
        (gpus(count=1), None),
    ],
)
def test_what_nvlinks_allow(own, rate):
    assert nvlink_gb_s(own) == pytest.approx(rate)


@pytest.mark.parametrize(
    ("model", "count", "rate"),
    [
        (H100, 8, 460),
        ("NVIDIA H200", 8, 431),
        ("NVIDIA A100-SXM4-80GB", 8, 228),
        ("Tesla V100-SXM2-32GB", 8, 110),
        ("NVIDIA A100 80GB PCIe", 4, 25),
        ("AMD Instinct MI300X VF", 8, 314),
        *((name, 8, None) for name in ("NVIDIA H100 PCIe", "NVIDIA H200 NVL", "NVIDIA GH200")),
        (H100, 4, None),
    ],
)
def test_a_mark_is_only_for_its_own_kind(model, count, rate):
    mark = published_mark(gpus(model, count))
    assert (mark and mark.busbw_gb_s) == rate


NO_NVLINKS = {"links": lambda gpu: []}
B200 = gpus("NVIDIA B200", capability=(10, 0))
PCIE = gpus("NVIDIA A100 80GB PCIe", 4, (8, 0), **NO_NVLINKS)


@pytest.mark.parametrize(
    ("hosts", "wanted"),
    [
        ([host()], []),
        ([host(), host("b", 470)], []),
        ([host(busbw=365)], [("gpu-rate", "warn", "a", False)]),  # NVLS is off.
        ([host(busbw=40)], [("gpu-rate", "fail", "a", False), ("gpu-rate", "warn", "a", False)]),
        (
            [host(), host("b", 40)],
            [("gpu-rate", "fail", "b", True), ("gpu-rate", "warn", "b", False)],
        ),
        (
            [host(busbw=40, own=gpus(**NO_NVLINKS))],  # Every link is down.
            [("gpu-rate", "fail", "a", False), ("gpu-rate", "warn", "a", False)],
        ),
        ([host(own=with_health(3, nvlinks=(SWITCH,) * 17))], [("gpu-links", "fail", "a", True)]),
        ([host(own=gpus(links=lambda gpu: [SWITCH] * 14))], [("gpu-links", "fail", "a", True)]),
        ([host(own=gpus(**NO_NVLINKS))], []),  # in a virtual machine that hides them
        ([host(own=with_health(0, pcie_lanes=8))], [("gpu-links", "fail", "a", True)]),
        ([host(own=with_health(2, problem="no NVML"))], [("gpu-links", "unknown", "a", False)]),
        ([host(network="Socket")], [("transport", "fail", "a", False)]),
        ([host(), host("b", network="Socket")], [("transport", "fail", "b", True)]),
        ([host(network="Socket", has_rdma_ports=False)], []),
        ([host(network="unknown")], [("transport", "unknown", "a", False)]),
        ([host(busbw=830, own=B200)], [("gpu-rate", "unknown", "", False)]),
        ([host(busbw=830, own=B200), host("b", 820, B200)], []),
        ([host(busbw=12, own=PCIE)], [("gpu-rate", "warn", "a", False)]),
        ([host(busbw=300, size=GIB // 4)], [("gpu-rate", "unknown", "", False)]),
    ],
)
def test_verdicts(hosts, wanted):
    found = [one for one in gpu_findings(hosts) if one.status != "pass"]
    assert [(one.check, one.status, "".join(one.hosts), one.drains) for one in found] == wanted


def on_made_up_host(folder, files, flags, hidden=(), **variables):
    write_files(folder / "kernel", files)
    made_up = {"STAND_IN_MODEL": H100, "MADE_UP_GB_S": "480", "MADE_UP_KERNEL": f"{folder}/kernel"}
    env = STAND_IN_GPU | hiding("horovod", *hidden) | made_up | variables
    return run(f"python -m tests.programs.on_made_up_host {flags}", env)


def accept(folder, files, flags="", hidden=(), **variables):
    """How it ended, with the findings by check and status, and the hosts to drain."""
    finished = on_made_up_host(folder, files, f"accept --out {folder} {flags}", hidden, **variables)
    report = json.loads((folder / "findings.json").read_text())
    found = {(one["check"], one["status"]): one["message"] for one in report["findings"]}
    return finished, found, report["drain"]


@pytest.mark.slow
def test_8_healthy_h100s_pass_with_no_baseline(tmp_path):
    finished, found, _ = accept(tmp_path, nvidia_host(), "--duration 2s", NCCL_ALGO="NVLS")
    assert finished.ok().out.endswith("PASS\n")
    assert {check for check, status in found if status != "pass"} <= {"setup"}  # few cores
    assert {("gpu-links", "pass"), ("transport", "pass"), ("burn-in", "pass")} <= set(found)
    assert "of the 370.8 GB/s expected from its NVLinks" in finished.out
    assert "against 460, from Azure/azurehpc-health-checks" in finished.out
    (row,) = read_rows(tmp_path / "hosts.csv")
    assert (row["np"], row["backend"], row["size_bytes"]) == ("8", "nccl", str(16 << 16))
    assert "network=IB" in row["parameters"] and "transport=P2P+NVLS" in row["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "check", "text", "drains"),
    [
        (
            {"STAND_IN_NVLINKS": "18,18,18,17,18"},
            "gpu-links",
            "0000:3a:00.0 in {host} has 17 active NVLinks, and its siblings have 18",
            True,
        ),
        ({"STAND_IN_NETWORK": "Socket"}, "transport", "NCCL uses sockets on {host}", False),
    ],
)
def test_8_h100s_with_a_fault(tmp_path, variables, check, text, drains):
    finished, found, drain = accept(tmp_path, nvidia_host(), **variables)
    (name,) = {row["parameters"].partition("host=")[2] for row in read_rows(tmp_path / "hosts.csv")}
    assert finished.code == 1 and [one for one, status in found if status == "fail"] == [check]
    assert text.format(host=name.partition(";")[0]) in found[check, "fail"]
    assert bool(drain) == drains


@pytest.mark.slow
def test_a_gpu_that_another_job_uses_is_no_fault(tmp_path):
    busy = {"STAND_IN_BUSY_PERCENT": "0,90,0", "MADE_UP_GB_S": "100"}
    finished, found, drain = accept(tmp_path, nvidia_host(), "--quick", **busy)
    assert finished.out.endswith("UNKNOWN\n") and not drain, finished
    assert "(GPU 0000:1a:00.0 is in use 90% of the time)" in found["idle", "unknown"]


@pytest.mark.slow
def test_a_gpu_that_cuda_has_lost_is_a_fault(tmp_path):
    finished, found, _ = accept(tmp_path, nvidia_host(3), STAND_IN_GPUS="2")
    assert finished.code == 1 and "3 GPUs, but CUDA finds only 2" in found["backend", "fail"]


AMD = {"STAND_IN_MODEL": MI300X, "MADE_UP_GB_S": "320", "LD_LIBRARY_PATH": ""}


@pytest.mark.slow
def test_8_mi300xs_run_rccl(tmp_path):
    driver_only = AMD | {"LD_LIBRARY_PATH": STAND_IN_GPU["LD_LIBRARY_PATH"].partition(":")[0]}
    finished, found, _ = accept(tmp_path, amd_host(), hidden=["cupy"], **driver_only)
    assert finished.ok().out.endswith("PASS\n")
    assert "# nccl: rccl 2.22.3, rccl_path" in finished.out and "driver 6.8.5" in finished.out
    assert "against 314" in finished.out and ("gpu-links", "pass") in found
    (row,) = read_rows(tmp_path / "hosts.csv")
    assert (row["np"], row["device"]) == ("8", "gpu") and "rccl=2.22.3" in row["parameters"]


@pytest.mark.slow
def test_gpus_that_we_cannot_use_never_pass(tmp_path):
    accept(tmp_path, {}, hidden=["cupy", "torch"], **AMD)
    flags = f"--baseline {tmp_path} -np 2"
    finished, found, _ = accept(tmp_path, amd_host(), flags, hidden=["cupy", "torch"], **AMD)
    assert finished.code == 1 and ("baseline", "pass") in found
    assert "Install a PyTorch built for ROCm" in found["backend", "unknown"]


@pytest.mark.slow
def test_the_benchmark_with_no_flags_takes_every_gpu_and_what_fits(tmp_path):
    flags = f"--steps 1 --warmup-steps 0 --csv {tmp_path}/r.csv"
    on_made_up_host(tmp_path, nvidia_host(), flags, STAND_IN_MEMORY_MIB="1093").ok()
    rows = read_rows(tmp_path / "r.csv")
    assert {(row["np"], row["status"]) for row in rows} == {("8", "ok")}
    largest = {row["backend"]: int(row["size_bytes"]) for row in rows}
    assert largest == {"mpi": 4, "cpu": 4, "nccl": 256 << 10}
