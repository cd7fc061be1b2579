"""Reading a log of any known tool."""

from collections import Counter
from hashlib import sha256
from pathlib import Path

from allreduce_bench.errors import BadInput
from allreduce_bench.importers import imb, kungfu, nccl_json, nccl_tests, osu, pairwise, training
from allreduce_bench.importers.common import GivenFacts, ImportedRun
from allreduce_bench.importers.host_surveys import is_survey, on_hosts, with_failed_hosts
from allreduce_bench.importers.lines import remove_tags, split_lines
from allreduce_bench.importers.prefixes import split_by_host
from allreduce_bench.text import read_text


def read_log(path: Path, given: GivenFacts) -> list[ImportedRun]:
    """Return the runs that any importer finds in a file, with their run ids set."""
    text = read_text(path)
    try:
        runs = _run_importers(text, given)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    if not runs:
        raise BadInput(
            f"{path} holds no output of nccl-tests, rccl-tests, OSU, the Intel MPI Benchmarks, "
            "Horovod's synthetic benchmark or KungFu, nor a table with columns test, G, nodes and "
            "avg_bus_bw_GBs. Give the whole of what one of them printed"
        )
    # The id follows from the figures, so a log imported twice does not count as two launches.
    # A host may repeat its figures by chance, so in a survey the other hosts' count too.
    seen: Counter[str] = Counter()
    others = (
        sha256(repr([run.rows for run in runs]).encode()).hexdigest() if is_survey(runs) else ""
    )
    for run in runs:
        content = repr(run.rows)
        seen[content] += 1
        digest = sha256(f"{seen[content]} {content}{others}".encode()).hexdigest()[:12]
        for row in run.rows:
            row.run_id = f"{run.name}-{digest}" if run.name else f"r{digest}"
    return runs


def _run_importers(text: str, given: GivenFacts) -> list[ImportedRun]:
    runs, text = nccl_json.read(text, given)
    raw_lines = split_lines(text)
    parts = split_by_host([*map(remove_tags, raw_lines)])
    readers = (nccl_tests.read, osu.read, imb.read, kungfu.read)
    runs += on_hosts(
        [(host, [run for read in readers for run in read(own, given)]) for host, own in parts]
    )
    lines = [line for part in parts for line in part.lines]
    runs = with_failed_hosts(runs, lines)
    return [*runs, *training.read(raw_lines, given), *pairwise.read("\n".join(lines), given)]
