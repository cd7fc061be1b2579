import pytest

from allreduce_bench.cases.case import Case
from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.host.limits import largest_cache
from allreduce_bench.measure.rotation import pool_slots
from tests.support.running import (
    NO_EXTENSION,
    STAND_IN_GPU,
    bench,
    compiled,
    mpirun,
    several_runs,
)
from tests.support.threads import job_on_threads

# Prints how many different outputs the calls had. With SKIP, it leaves one call undone.
WITNESS = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
static void *seen[4096];
static int different, calls;
int MPI_Allreduce(const void *in, void *out, int n, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    if (type == MPI_FLOAT) {
        int at = 0;
        while (at < different && seen[at] != out) at++;
        if (at == different) seen[different++] = out;
        if (getenv("SKIP") && ++calls == atoi(getenv("SKIP"))) return 0;
    }
    return PMPI_Allreduce(in, out, n, type, op, comm);
}
__attribute__((destructor)) static void tell(void) { if (different) printf("saw %d\n", different); }
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    library = compiled(WITNESS, tmp_path_factory.mktemp("witness") / "witness.so")
    return f"{mpirun(2)} -x LD_PRELOAD={library}"


@pytest.mark.parametrize("count", [1, 1 << 20, 7 << 20, 11 << 20, 1 << 28])
def test_the_pool_outgrows_the_cache(count):
    slots = pool_slots(Case((count,), timing="pipelined", rotates=True), 2)
    assert slots >= 2 and slots * max(8 * count, 8192) >= 2 * largest_cache()
    assert slots >= 20 or 20 % slots == 0


@pytest.mark.parametrize(("size", "slots"), [(8, 20), (4 << 20, 20), (16 << 20, 8), (128 << 20, 0)])
def test_nccl_tests_rotates_within_its_largest_size(size, slots):
    assert pool_slots(Case((size // 4,), timing="pipelined", rotation_bytes=128 << 20), 2) == slots


def test_a_backend_that_cannot_rotate_is_not_timed_as_if_it_did():
    assert "cannot move its buffers" in job_on_threads(Measure, "--sizes 4 --rotate").error()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timing", "env", "pool"),
    [
        ("isolated", {}, "real"),
        ("pipelined", {}, "small"),
        ("isolated", NO_EXTENSION, "small"),
        ("pipelined", NO_EXTENSION, "small"),
    ],
)
def test_every_slot_is_used_and_every_call_checked(watched, tmp_path, timing, env, pool):
    size, slots = (
        ("4M", pool_slots(Case((1 << 20,), rotates=True), 2)) if pool == "real" else ("256K", 32)
    )
    steps = slots + 10 if timing == "isolated" else slots // 20 + 2
    flags = f"--backend mpi --sizes {size} --rotate --timing {timing} --steps {steps}"
    flags += " --warmup-steps 0"

    def measure(env):
        if pool == "real":
            return bench(flags, watched, env)
        return several_runs(tmp_path, watched, env, flags)[0]

    finished = measure(env).ok()
    assert f"saw {slots + 1}" in finished.out  # the last checks run on the operation's own block
    assert "rotate=on" in finished.rows[0]["parameters"]
    skipping = measure(env | {"SKIP": str(slots + 3)})
    assert (skipping.code, skipping.column("status")) == (1, ["wrong"])


@pytest.mark.slow
def test_each_backend_that_rotates(tmp_path):
    flags = "--backend mpi,cpu,nccl,torch-gloo --algorithm shm,ring --collective allreduce,scatter"
    flags += " --op avg --sizes 256K --steps 2 --warmup-steps 1 --rotate"
    ways = (flags, f"{flags} --in-place --timing pipelined")
    isolated, pipelined = several_runs(tmp_path, mpirun(2), STAND_IN_GPU, *ways)
    for rows in (isolated.ok().rows, pipelined.ok().rows):
        assert [row["status"] for row in rows if row["note"] != "cpu has no scatter"] == ["ok"] * 8
