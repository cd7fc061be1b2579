from dataclasses import replace

import pytest

from allreduce_bench.host import cores_of, limits, variables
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
    assert [cores_of(facts + elsewhere, rank) for rank in range(len(facts))] == wanted


def test_one_table_says_what_is_forwarded_compared_and_recorded():
    names = "NCCL_ALGO NCCL_TOKEN NCCL_HOSTID OMPI_MCA_pml PATH PATHEXT HOME"
    environment = dict.fromkeys(names.split(), "x")
    assert variables.forwarded(environment) == ["NCCL_ALGO", "NCCL_HOSTID", "NCCL_TOKEN", "PATH"]
    assert list(variables.digests(environment)) == ["NCCL_ALGO", "NCCL_TOKEN", "OMPI_MCA_pml"]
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
