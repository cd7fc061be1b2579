"""The settings that each library is given."""

import re

import pytest

from allreduce_bench.errors import BadInput
from allreduce_bench.tune.choices import NO_LIMIT, Candidate, SizeRule, for_all_sizes
from allreduce_bench.tune.libraries import LIBRARIES, Horovod, IntelMpi, Mpich, Nccl
from allreduce_bench.tune.libraries.base import Site
from tests.support.running import run
from tests.tune.real_mpis import OPEN_MPI

TREE = Candidate("tree ll", ("tree", "ll"))


def site(version):
    return Site(version, 4, 2)


def test_intel_mpi_keeps_the_present_presets_at_other_sizes(monkeypatch):
    monkeypatch.setenv("I_MPI_ADJUST_ALLREDUCE", "1:0-100")
    spans = [SizeRule(4096, NO_LIMIT, Candidate("preset 8", (8,)))]
    library = IntelMpi(site("Intel(R) MPI Library 2021.17"))
    assert library.settings({"allreduce": spans, "allgather": spans}) == {
        "I_MPI_ADJUST_ALLREDUCE": "1:0-100;0:101-4095;8",
        "I_MPI_ADJUST_ALLGATHER": "0:0-1023;8",
    }
    monkeypatch.setenv("I_MPI_ADJUST_ALLGATHER", "0:0-99;3:100-200")
    assert library.ruled_sizes("allgather") == [(400, 800)]
    monkeypatch.setenv("I_MPI_ADJUST_ALLREDUCE", "1:0-100@2-8")
    with pytest.raises(BadInput, match="Unset it"):
        library.settings({"allreduce": spans})


def test_mpich_is_kept_from_choosing_in_its_device():
    plan = {"broadcast": for_all_sizes(Candidate("binomial", ()))}
    assert Mpich(site("MPICH 4.3")).settings(plan) == {
        "MPIR_CVAR_BCAST_INTRA_ALGORITHM": "binomial",
        "MPIR_CVAR_BCAST_DEVICE_COLLECTIVE": "0",
    }


def test_horovod_gets_bytes_and_milliseconds():
    library = Horovod(site("Horovod 0.28.1"))
    plan = {"ResNet50": for_all_sizes(library.candidates("ResNet50")[0])}
    wanted = {"HOROVOD_FUSION_THRESHOLD": "134217728", "HOROVOD_CYCLE_TIME": "1"}
    assert library.settings(plan) == wanted


@pytest.mark.parametrize(("version", "prefix"), [("2.23.4", ""), ("2.27.5", "allreduce:")])
def test_nccl_names_the_collective_where_it_can(version, prefix):
    library = Nccl(site(f"NCCL {version}"))
    wanted = {"NCCL_ALGO": f"{prefix}tree", "NCCL_PROTO": f"{prefix}ll"}
    assert library.settings({"allreduce": for_all_sizes(TREE)}) == wanted
    assert bool(library.candidates("allgather")) == bool(prefix)


def test_nccl_gets_no_file_even_where_a_tuner_could_read_one(monkeypatch):
    monkeypatch.setenv("NCCL_TUNER_PLUGIN", "libnccl-tuner-example.so")
    library = Nccl(site("NCCL 2.27.5"))
    assert not library.chooses_by_size("allreduce")
    assert library.settings({"allreduce": for_all_sizes(TREE)}).keys() == {
        "NCCL_ALGO",
        "NCCL_PROTO",
    }


@pytest.mark.parametrize("kind", LIBRARIES, ids=lambda kind: kind.name)
def test_a_second_run_would_know_every_variable_that_the_first_may_set(kind):
    for version in ("4.1", "5.0"):
        library = kind(site(f"{kind.name} {version}"))
        candidates = library.candidates("allreduce")
        every = [library.settings({"allreduce": for_all_sizes(one)}) for one in candidates]
        every += [one.variables for one in library.general_candidates(1 << 30)]
        assert all(re.fullmatch(kind.variable_pattern, name) for names in every for name in names)


@pytest.mark.slow
def test_an_open_mpi_without_its_tuned_collectives_is_refused(tmp_path):
    finished = run(f"python -m allreduce_bench tune --out {tmp_path}", {"OMPI_MCA_coll": "^tuned"})
    assert "are off" in finished.error()


@pytest.mark.slow
def test_an_algorithm_that_env_sh_would_activate_is_refused(monkeypatch):
    OPEN_MPI.library(monkeypatch)
    monkeypatch.setenv("OMPI_MCA_coll_tuned_scan_algorithm", "1")
    with pytest.raises(BadInput, match="would turn that on"):
        OPEN_MPI.library(monkeypatch)
