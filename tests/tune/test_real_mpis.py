"""Every candidate, and the env.sh that `tune` writes, on each real MPI."""

import json
import re
from contextlib import ExitStack
from itertools import zip_longest

import pytest

from allreduce_bench.tune.choices import for_all_sizes
from allreduce_bench.tune.goals import sweep
from allreduce_bench.tune.libraries import IntelMpi, Mpich, OpenMpi
from allreduce_bench.tune.libraries.base import MPI_NAMES
from tests.support.running import ON_INTEL_MPI, ON_MPICH, mpirun, read_rows, run
from tests.tune.made_up import MadeUpTrials, mpirun_of, sourced, tuned
from tests.tune.real_mpis import INTEL_MPI, MPICH, OPEN_MPI, each_mpi, only_on_x86

pytestmark = pytest.mark.slow

SHORT_TUNE = "python -m tests.tune.short_tune tune"


@pytest.fixture
def fast_cluster(cluster):
    """Without the limit of 1 Gbit/s, for tests that time nothing."""
    with ExitStack() as stack:
        for host in cluster.hosts[:3]:
            stack.enter_context(cluster.slow_host(host, "100gbit"))
        yield cluster


@pytest.fixture(scope="module")
def conformance(tmp_path_factory):
    """Returns conformance.c's binary for an MPI, which is compiled once."""
    binaries = {}

    def binary(mpi):
        if mpi.version not in binaries:
            binaries[mpi.version] = mpi.compile("conformance", tmp_path_factory.mktemp("binary"))
        return binaries[mpi.version]

    return binary


def forcing(library, **names):
    """The settings that put each collective on the candidate of this name."""
    return library.settings(
        {
            collective: for_all_sizes(one)
            for collective, name in names.items()
            for one in library.candidates(collective)
            if one.name == name
        }
    )


def side_by_side(library, needs_builtin_ops):
    """Plans that hold each candidate once, beside one of every other collective."""
    columns = [
        [(name, c) for c in library.candidates(name) if c.needs_builtin_ops == needs_builtin_ops]
        for name in MPI_NAMES
    ]
    for row in zip_longest(*columns):
        yield {name: for_all_sizes(candidate) for name, candidate in filter(None, row)}


@each_mpi
@pytest.mark.parametrize("programs", ["any", "builtin"])
def test_every_algorithm_is_right_for_the_programs_that_it_is_offered_to(
    fast_cluster, conformance, monkeypatch, mpi, programs
):
    library, binary = mpi.library(monkeypatch), conformance(mpi)
    plans = [*side_by_side(library, needs_builtin_ops=programs == "builtin")]
    assert plans
    for plan in plans:
        command = f"{mpi.mpirun(fast_cluster)} {binary} {programs} {' '.join(plan)}"
        finished = mpi.run(command, library.settings(plan))
        assert (finished.code, "RIGHT" in finished.out) == (0, True), (plan, finished)


@each_mpi
def test_the_general_settings_are_right_for_any_program(
    fast_cluster, conformance, tmp_path, monkeypatch, mpi
):
    library, binary = mpi.library(monkeypatch), conformance(mpi)
    # Some libraries' own defaults are wrong for mixed datatypes, so safe algorithms are forced.
    plan = next(side_by_side(library, needs_builtin_ops=False))
    del plan["barrier"]  # it sends no data
    candidates = library.general_candidates(1 << 20)
    assert len(candidates) >= 3
    for candidate in candidates:
        settings = library.settings(plan) | candidate.variables
        if "UCX_RNDV_THRESH" in settings:
            settings["MPIR_CVAR_CH4_NETMOD"] = "ucx"
        forwarding = ";".join(mpirun_of(mpi.programs).forwarding_commands(settings)) or ":"
        (tmp_path / "run").write_text(
            f"{forwarding}; {mpi.mpirun(fast_cluster)} {binary} any {' '.join(plan)}"
        )
        assert "RIGHT" in mpi.run(f"sh {tmp_path}/run", settings).ok().out, candidate


@pytest.mark.parametrize(
    ("mpi", "collective", "name"),
    [
        (OPEN_MPI, "allreduce", "ring"),
        (OPEN_MPI, "reduce", "binomial"),
        (OPEN_MPI, "broadcast", "scatter and ring"),
        (OPEN_MPI, "alltoall", "bruck"),
        pytest.param(INTEL_MPI, "reduce_scatter", "preset 2", marks=only_on_x86),
    ],
)
def test_both_checks_catch_an_unsafe_algorithm(
    fast_cluster, conformance, monkeypatch, mpi, collective, name
):
    library, binary = mpi.library(monkeypatch), conformance(mpi)
    settings = forcing(library, **{collective: name})
    assert library.unsafe_variables(settings)
    in_c = mpi.run(f"{mpi.mpirun(fast_cluster)} {binary} any {collective}", settings)
    # An unsafe algorithm may write outside the buffers, and so crash before the result is seen.
    assert in_c.code and (f"WRONG {collective}" in in_c.out or "signal 11" in in_c.err), in_c
    launcher = mpirun(4) if mpi is OPEN_MPI else "mpirun -np 4"
    check = f"python -m allreduce_bench tune-check --collective {collective}"
    own = mpi.run(f"{launcher} {check} --supervised 1", settings)
    assert own.code and re.search(r"non-commutative|different datatypes|truncated", own.err), own


def test_tunes_own_check_accuses_no_safe_algorithm(monkeypatch):
    library = OPEN_MPI.library(monkeypatch)
    settings = library.settings(next(side_by_side(library, needs_builtin_ops=False)))
    command = f"{mpirun(5)} python -m tests.programs.legal_calls {' '.join(MPI_NAMES)}"
    assert run(command, settings).ok().out.split() == ["checked"] * 5


# An algorithm, and how much of an array each of two ranks adds under it, but not by default.
TELLTALES = {
    OpenMpi: ("linear", ["1.00", "0.00"]),
    Mpich: ("reduce_scatter_allgather", ["0.50", "0.50"]),
    IntelMpi: ("preset 1", ["1.00", "1.00"]),
}


@each_mpi
def test_a_plain_program_obeys_env_sh_on_every_host_though_the_folder_is_gone(
    cluster, tmp_path, monkeypatch, mpi
):
    slots = (1, 1)
    library, binary = mpi.library(monkeypatch, slots), mpi.compile("observe", tmp_path)
    name, shares = TELLTALES[mpi.kind]
    wanted = forcing(library, allreduce=name).items()

    def slowdown(settings, size, is_proof):
        # The last rule of a list counts. Preset 11 must not pass for preset 1.
        is_wanted = all(
            re.search(rf"(?<!\d){re.escape(value)}$", settings.get(name, ""))
            for name, value in wanted
        )
        return (0.5 if is_wanted else 1) * (0.5 if "MALLOC_MMAP_MAX_" in settings else 1)

    launches = MadeUpTrials(slowdown, launch_command=mpirun_of(mpi.programs))
    script = tuned(
        tmp_path / "tuned", lambda: library, launches, [sweep("allreduce", [1 << 20])]
    ).script
    program = f"{mpi.mpirun(cluster, slots)} {'-x HOME' if mpi.kind is OpenMpi else ''} {binary}"

    def seen(setup):
        (tmp_path / "run").write_text(f"{setup}; {program}")
        out = mpi.run(f"sh {tmp_path}/run").ok().out
        return [found[1:] for found in sorted(re.findall(r"rank (.) adds (\S+) .* maps (.)", out))]

    assert all(
        one != share and maps == "1" for (one, maps), share in zip(seen(":"), shares, strict=True)
    )
    assert seen(f". {script}; rm -r {script.parent}") == [(one, "0") for one in shares]


@pytest.mark.alone
def test_on_slow_hosts_only_the_flag_lets_tune_write_the_ring(cluster, tmp_path):
    """The ring is about three times as fast there, and no safe algorithm comes near it."""
    command = f"{cluster.on()} {SHORT_TUNE} {cluster.flags(1, 1, 1)} --sizes 2M"
    # With values of the user's own for the general settings, none is tried.
    own = {"MALLOC_MMAP_MAX_": "65536", "UCX_RNDV_THRESH": "auto"}
    own |= {"OMPI_MCA_btl_tcp_eager_limit": "65536", "OMPI_MCA_btl_tcp_sndbuf": "0"}
    plain = run(f"{command} --out {tmp_path}/plain", own).ok()
    assert "ring" in plain.out.partition("In the search, ")[2].partition(" was ")[0], plain
    assert "add --builtin-ops-only" in plain.out
    vouched = run(f"{command} --out {tmp_path}/vouched --builtin-ops-only", own).ok()
    assert re.search(r"^TUNED: allreduce .* with .*ring", vouched.out, re.MULTILINE), vouched
    rows = read_rows(tmp_path / "vouched/proof.csv")
    assert {row["label"] for row in rows} == {"before", "tuned"}
    # A setting may apply only from the size that was tuned, so the calls must reach that size.
    binary = OPEN_MPI.compile("conformance", tmp_path, f"-DLARGEST_COUNT={(2 << 20) // 8 + 1}")
    for folder, programs, word in (("plain", "any", "RIGHT"), ("vouched", "any", "WRONG")):
        settings = sourced(tmp_path / folder / "env.sh")
        assert word in run(f"{cluster.mpirun(1, 1, 1)} {binary} {programs} allreduce", settings).out


def yielding(mpi):
    """Only those of its variables that keep its ranks from spinning or being pinned."""
    return {name: value for name, value in mpi.env.items() if re.search("YIELD|THROTTLE|PIN", name)}


@pytest.mark.parametrize(
    ("env", "name", "variable"),
    [
        (ON_MPICH | yielding(MPICH), "MPICH", "MPIR_CVAR_GATHER_INTRA_ALGORITHM"),
        pytest.param(
            ON_INTEL_MPI | yielding(INTEL_MPI), "Intel", "I_MPI_ADJUST_GATHER", marks=only_on_x86
        ),
    ],
    ids=["mpich", "intel-mpi"],
)
def test_the_other_mpis_are_found_and_get_only_what_was_proved(tmp_path, env, name, variable):
    flags = f"-np 2 --collective gather --sizes 1K --out {tmp_path}"
    finished = run(f"python -m allreduce_bench tune {flags}", env).ok()
    assert f"# Tuning {name}" in finished.out and "is dropped" not in finished.out
    is_tuned = "TUNED: gather" in finished.out
    assert is_tuned or "UNCHANGED: " in finished.out
    assert (variable in (tmp_path / "env.sh").read_text()) == is_tuned
    assert json.loads((tmp_path / "findings.json").read_text())["command"] == "tune"
