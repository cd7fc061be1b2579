"""The settings that each library is given, and `tune` on the real ones."""

import json

import pytest

from allreduce_bench.errors import BadInput
from allreduce_bench.tune.choices import NO_LIMIT, Candidate, Span, everywhere
from allreduce_bench.tune.libraries import Horovod, IntelMpi, Mpich, Nccl
from allreduce_bench.tune.libraries.base import Site
from tests.support.running import ON_INTEL_MPI, ON_MPICH, read_rows, run

TREE = Candidate("tree ll", ("tree", "ll"))


@pytest.fixture
def site(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return lambda version: Site(version, 4, 2, write_file)


def test_intel_mpi_keeps_the_present_presets_at_other_sizes(site, monkeypatch):
    monkeypatch.setenv("I_MPI_ADJUST_ALLREDUCE", "1:0-100")
    spans = [Span(4096, NO_LIMIT, Candidate("preset 8", (8,)))]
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


def test_mpich_is_kept_from_choosing_in_its_device(site):
    plan = {"broadcast": everywhere(Candidate("binomial", ()))}
    assert Mpich(site("MPICH 4.3")).settings(plan) == {
        "MPIR_CVAR_BCAST_INTRA_ALGORITHM": "binomial",
        "MPIR_CVAR_BCAST_DEVICE_COLLECTIVE": "0",
    }


def test_horovod_gets_bytes_and_milliseconds(site):
    library = Horovod(site("Horovod 0.28.1"))
    plan = {"ResNet50": everywhere(library.candidates("ResNet50")[0])}
    wanted = {"HOROVOD_FUSION_THRESHOLD": "134217728", "HOROVOD_CYCLE_TIME": "1"}
    assert library.settings(plan) == wanted


@pytest.mark.parametrize(("version", "prefix"), [("2.23.4", ""), ("2.27.5", "allreduce:")])
def test_nccl_names_the_collective_where_it_can(site, version, prefix):
    library = Nccl(site(f"NCCL {version}"))
    wanted = {"NCCL_ALGO": f"{prefix}tree", "NCCL_PROTO": f"{prefix}ll"}
    assert library.settings({"allreduce": everywhere(TREE)}) == wanted
    assert bool(library.candidates("allgather")) == bool(prefix)


def test_nccls_tuner_gets_a_table_for_these_hosts_and_ranks(site, monkeypatch, tmp_path):
    monkeypatch.setenv("NCCL_TUNER_PLUGIN", "libnccl-tuner-example.so")
    settings = Nccl(site("NCCL 2.27.5")).settings({"reduce_scatter": [Span(0, 65536, TREE)]})
    assert settings == {"NCCL_TUNER_CONFIG_FILE": str(tmp_path / "nccl-tuner.csv")}
    _, rule = (tmp_path / "nccl-tuner.csv").read_text().splitlines()
    assert rule == "reducescatter,0,65536,tree,ll,-1,2,4"
    monkeypatch.setenv(*settings.popitem())
    ruled = Nccl(site("NCCL 2.27.5")).ruled_sizes
    assert (ruled("reduce_scatter"), ruled("reduce")) == ([(0, 65536)], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "name", "variable"),
    [
        (None, "Open MPI", "OMPI_MCA_coll_tuned_dynamic_rules_filename"),
        (ON_MPICH, "MPICH", "MPIR_CVAR_GATHER_INTRA_ALGORITHM"),
        (ON_INTEL_MPI, "Intel", "I_MPI_ADJUST_GATHER"),
    ],
    ids=["open-mpi", "mpich", "intel-mpi"],
)
@pytest.mark.alone
def test_on_a_real_mpi_it_writes_only_what_it_proved(tmp_path, env, name, variable):
    flags = f"-np 2 --collective gather --sizes 1K --out {tmp_path}"
    finished = run(f"python -m allreduce_bench tune {flags}", env).ok()
    assert f"# Tuning {name}" in finished.out and "is dropped" not in finished.out
    is_tuned = "TUNED: gather" in finished.out
    assert is_tuned or "UNCHANGED: " in finished.out
    assert (variable in (tmp_path / "env.sh").read_text()) == is_tuned
    if is_tuned:
        assert {row["label"] for row in read_rows(tmp_path / "proof.csv")} == {"before", "tuned"}
    assert json.loads((tmp_path / "findings.json").read_text())["command"] == "tune"


@pytest.mark.slow
def test_open_mpi_with_its_tuned_collectives_off_is_refused(tmp_path):
    finished = run(f"python -m allreduce_bench tune --out {tmp_path}", {"OMPI_MCA_coll": "^tuned"})
    assert "are off" in finished.error()
