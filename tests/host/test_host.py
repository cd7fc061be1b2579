from dataclasses import replace

import pytest

from allreduce_bench.host import core_share, limits, network, variables
from tests.support.gpu_hosts import write_files
from tests.support.threads import facts_on


@pytest.mark.parametrize(
    ("affinities", "quota", "wanted"),
    [
        ([range(8)] * 2, 64, [4, 4]),
        ([range(6), range(6, 8)], 64, [6, 2]),
        ([range(8)] * 2, 4, [2, 2]),
        ([range(2)] * 3, 64, [1, 1, 1]),
    ],
)
def test_a_ranks_cores(affinities, quota, wanted):
    facts = [replace(facts_on("a"), cores=frozenset(a), cpu_quota=quota) for a in affinities]
    elsewhere = [facts_on("b")]
    assert [core_share(facts + elsewhere, rank) for rank in range(len(facts))] == wanted


def test_only_active_rdma_ports_count(tmp_path, monkeypatch):
    ports = {"mlx5_0/ports/1": "4: ACTIVE", "mlx5_1/ports/1": "1: DOWN"}
    for port, state in ports.items():
        write_files(tmp_path / port, {"state": state, "rate": "200 Gb/sec (4X HDR)"})
    monkeypatch.setattr(network, "_RDMA_DEVICES", tmp_path)
    assert network.rdma_ports() == {"mlx5_0:1": (200_000, None, True)}


def test_every_family_that_can_change_the_speed_is_forwarded_compared_and_recorded():
    names = """CUDA_DEVICE_MAX_CONNECTIONS OMP_NUM_THREADS LD_PRELOAD UCC_TLS HCOLL_ENABLE_SHARP
        SHARP_COLL_ENABLE_SAT OFI_NCCL_PROTOCOL RCCL_MSCCL_ENABLE PSM3_NIC XLA_FLAGS KERAS_BACKEND
        OPAL_PREFIX I_MPI_FABRICS MPICH_ASYNC_PROGRESS MPIR_CVAR_DEVICE_COLLECTIVES NCCL_PROTO"""
    environment = dict.fromkeys(sorted(names.split()), "1")
    for kept in (variables.forwarded, variables.compared, variables.recorded):
        assert list(kept(environment)) == list(environment)


def test_ranks_may_be_pinned_to_different_ports():
    pins = "NCCL_IB_HCA NCCL_SOCKET_IFNAME OMPI_MCA_btl_tcp_if_include UCX_NET_DEVICES FI_TCP_IFACE"
    environment = dict.fromkeys(sorted(pins.split()), "eth1")
    assert not variables.compared(environment) and variables.recorded(environment) == environment


def test_nothing_that_looks_like_a_secret_or_changes_with_each_launch_is_recorded():
    names = "HOROVOD_SECRET_KEY OMPI_MCA_orte_hnp_uri TF_VAR_db I_MPI_HYDRA_UUID NCCL_DEBUG_FILE"
    environment = dict.fromkeys(names.split(), "x")
    assert variables.recorded(environment | {"NCCL_IB_PKEY": "3"}) == {"NCCL_IB_PKEY": "3"}


def test_one_table_says_what_is_forwarded_compared_and_recorded():
    names = "NCCL_ALGO NCCL_TOKEN NCCL_HOSTID OMPI_MCA_pml PATH PATHEXT HOME"
    environment = dict.fromkeys(names.split(), "x")
    assert variables.forwarded(environment) == ["NCCL_ALGO", "NCCL_HOSTID", "NCCL_TOKEN", "PATH"]
    assert list(variables.compared(environment)) == ["NCCL_ALGO", "NCCL_TOKEN", "OMPI_MCA_pml"]
    assert variables.recorded(environment) == {"NCCL_ALGO": "x", "OMPI_MCA_pml": "x"}


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000", "memory.current": "3000", "memory.stat": "inactive_file 500"},
        {"memory.limit_in_bytes": "5000", "memory.usage_in_bytes": "2500"},
    ],
)
def test_a_cgroups_limit_bounds_the_memory(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_cgroup_folders", lambda controller: [tmp_path])
    assert limits.available_memory() == 2500
