import os

import psutil
import pytest

from tests.support.running import ON_MPICH, bench, compiled, mpirun, run

pytestmark = pytest.mark.slow

PROFILER = """
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm c) {
    if (count == 777) puts("profiled"), usleep(5000);
    return PMPI_Allreduce(in, out, count, type, op, c);
}
"""
# At one size every tenth call spoils an element, and at another every tenth does nothing.
FAULTY = """
#include <mpi.h>
int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm c) {
    static int calls[2];
    int size;
    PMPI_Type_size(type, &size);
    if (count * size == 80000 && ++calls[0] % 10 == 0) return 0;
    int error = PMPI_Allreduce(in, out, count, type, op, c);
    if (count * size == 40000 && ++calls[1] % 10 == 0) ((char *)out)[30001] ^= 1;
    return error;
}
"""


@pytest.mark.alone
def test_a_preloaded_profiler_sees_exactly_the_calls_that_were_asked_for(tmp_path):
    library = compiled(PROFILER, tmp_path / "profiler.so")
    launcher = f"{mpirun(2)} -x LD_PRELOAD={library}"
    flags = f"--backend mpi --sizes {777 * 4} --steps 3 --warmup-steps 2 --timing"
    isolated, pipelined = (bench(f"{flags} {t}", launcher).ok() for t in ("isolated", "pipelined"))
    # On each rank: the warm-up, the timed steps, and a step's worth of calls on changed inputs.
    assert isolated.out.count("profiled") == 2 * (5 + 1)
    assert pipelined.out.count("profiled") == 2 * (5 + 1) * 20
    assert isolated.column("loop") == ["native"]
    # Each call sleeps for 5 ms, and a step is one call in either timing.
    for finished in (isolated, pipelined):
        assert 5000 <= float(finished.rows[0]["time_min_us"]) < 10_000


@pytest.mark.parametrize("flags", ["", "--in-place", "-np 3 --op avg --dtype bfloat16"])
def test_the_c_loop_checks_every_step(tmp_path, flags):
    library = compiled(FAULTY, tmp_path / "faulty.so")
    sizes = "--sizes 40000,80000,120000 --steps 12 --warmup-steps 0"
    finished = bench(f"--backend mpi {sizes} {flags} '--mpi-args=-x LD_PRELOAD={library}'")
    assert (finished.code, finished.column("status")) == (1, ["wrong", "wrong", "ok"])
    assert f"element {15_000 if 'bfloat16' in flags else 7_500} is" in finished.rows[0]["note"]


def test_half_dtypes_call_no_python_while_they_are_timed():
    assert run(f"{mpirun(2)} python -m tests.programs.half_dtypes").ok().out == "native 0\n"


@pytest.mark.skipif(psutil.virtual_memory().available < 10 << 30, reason="needs 10 GiB of memory")
def test_counts_beyond_32_bits_are_chunked():
    flags = f"--dtype int8 --in-place --sizes {(1 << 31) + 5} --steps 1 --warmup-steps 0"
    # Page faults take most of the time, so MPI keeps its scratch buffer from call to call.
    env = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
    finished = bench(f"--backend mpi,cpu {flags}", env=env).ok()
    assert finished.column("status") == ["ok", "ok"]
    assert "chunks" in finished.rows[0]["note"]


def test_mpich_is_told_to_yield_when_ranks_outnumber_cores():
    one_core = f"taskset -c {min(os.sched_getaffinity(0))} mpiexec -n 2"
    (row,) = bench("--backend mpi --sizes 8 --steps 2", one_core, ON_MPICH).ok().rows
    assert "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1" in row["parameters"]
