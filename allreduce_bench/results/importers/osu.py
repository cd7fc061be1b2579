"""The blocking collective tests of the OSU micro-benchmarks."""

import re
from collections.abc import Iterator

from allreduce_bench.cases.collectives import BARRIER, COLLECTIVES
from allreduce_bench.errors import BadInput
from allreduce_bench.results.importers.common import NUMBER, Given, ImportedRun, sections, settle
from allreduce_bench.results.rates import fill_rates
from allreduce_bench.results.rows import CollectiveRow, Row

_TITLE = re.compile(r"OSU MPI(-\w+)? (.*?) Test")
_HEADER = re.compile(r"Size\s+Avg Latency")
_ROW = re.compile(rf"\s*(\d+)\s+({NUMBER})((?:\s+{NUMBER})*)(?:\s+(Pass|Fail))?\s*")
_LAUNCH = re.compile(r"\b(?:mpirun|mpiexec|srun)\b.*?\s-(?:np|n)\s+(\d+)\b.*osu_")
_FAILURE = re.compile(r".*(?:MPI_ABORT|BAD TERMINATION|exited on signal|VALIDATION ERROR).*")
_TESTS = {
    "Allreduce Latency": "allreduce",
    "Broadcast Latency": "broadcast",
    "Reduce Latency": "reduce",
    "Allgather Latency": "allgather",
    "Reduce_scatter Latency": "reduce_scatter",
    "All-to-All Personalized Exchange Latency": "alltoall",
    "Gather Latency": "gather",
    "Scatter Latency": "scatter",
}
_DTYPES = {"MPI_CHAR": "int8", "MPI_INT": "int32", "MPI_FLOAT": "float32", "MPI_DOUBLE": "float64"}


def read(text: str, given: Given) -> Iterator[ImportedRun]:
    for before, run in sections(text, _TITLE if _TITLE.search(text) else _HEADER):
        if failure := _FAILURE.search(run):
            yield ImportedRun([], f"the run failed: {failure[0].strip(' =')}")
            continue
        title = _TITLE.match(run)
        if title and title[2] not in _TESTS:
            raise BadInput(
                f"OSU's {title[2]} Test cannot be imported. These can: {', '.join(_TESTS)}"
            )
        named = _TESTS[title[2]] if title else None
        settle("the collective", "--collective", named, given.collective)
        if given.collective == BARRIER.name:
            raise BadInput("a barrier has no sizes, and this log has. Check --collective")
        launches = _LAUNCH.findall(before)
        ranks = int(launches[-1]) if launches else None
        settle("the number of ranks", "-np", ranks, given.ranks)
        device = "gpu" if title and title[1] else "cpu"
        rows = list(_rows(run, named or given.collective or "", ranks or given.ranks or 0, device))
        yield ImportedRun(rows, None if rows else "the run ended before it printed a row")


def _rows(run: str, name: str, ranks: int, device: str) -> Iterator[Row]:
    collective, dtype = COLLECTIVES[name], None
    # OSU's size for these is what one rank sends to one other.
    chunks = ranks if collective.has_chunks and not collective.reduces else 1
    for line in run.split("\n"):
        if datatype := re.search(r"Datatype: (\w+)", line):
            dtype = _DTYPES.get(datatype[1], datatype[1].lower())
        match = _ROW.fullmatch(line)
        if not match or not int(match[1]) or not float(match[2]):
            continue
        size, time, others, check = match.groups()
        time_us = None if check == "Fail" else float(time)
        row = CollectiveRow(
            run_id="",
            source="osu",
            backend="mpi",
            device=device,
            np=ranks,
            fusion="none",
            status={"Pass": "ok", "Fail": "wrong", None: "unchecked"}[check],
            collective=name,
            tensors=1,
            size_bytes=int(size) * chunks,
            dtype=dtype,
            op="sum" if collective.reduces else None,
            timing="isolated",
            loop="native",
            steps=next((int(word) for word in others.split() if word.isdecimal()), None),
            time_us=time_us,
            statistic="mean",
            time_mean_us=time_us,
        )
        fill_rates(row)
        yield row
