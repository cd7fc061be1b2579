import psutil
import pytest

from tests.support.running import bench, compiled, mpirun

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


def test_a_preloaded_profiler_sees_exactly_the_calls_that_were_asked_for(tmp_path):
    library = compiled(PROFILER, tmp_path / "profiler.so")
    launcher = f"{mpirun(2)} -x LD_PRELOAD={library}"
    flags = f"--backend mpi --sizes {777 * 4} --steps 3 --warmup-steps 2 --timing"
    isolated, pipelined = (bench(f"{flags} {t}", launcher).ok() for t in ("isolated", "pipelined"))
    # On each rank: the warm-up, the timed steps, and the call on changed inputs.
    assert isolated.out.count("profiled") == 2 * (5 + 1)
    assert pipelined.out.count("profiled") == 2 * (5 * 20 + 1)
    assert isolated.column("loop") == ["native"]
    # Each call sleeps for 5 ms, and a step is one call in either timing.
    for finished in (isolated, pipelined):
        assert 5000 <= float(finished.rows[0]["time_min_us"]) < 10_000


@pytest.mark.skipif(psutil.virtual_memory().available < 10 << 30, reason="needs 10 GiB of memory")
def test_counts_beyond_32_bits_are_chunked():
    flags = f"--dtype int8 --in-place --sizes {(1 << 31) + 5} --steps 1 --warmup-steps 0"
    finished = bench(f"--backend mpi,cpu {flags}").ok()
    assert finished.column("status") == ["ok", "ok"]
    assert "chunks" in finished.rows[0]["note"]
