"""The C of the collectives under ThreadSanitizer and AddressSanitizer."""

import shutil
from pathlib import Path

import pytest

from allreduce_bench.comm.host.topology import Locality, build_tree, number_caches
from tests.support.running import ROOT, run

pytestmark = pytest.mark.slow

HALT = {"TSAN_OPTIONS": "halt_on_error=1"}
SOURCES = (
    *("collectives", "pairwise", "pairwise_alltoallv", "outbox_copies", "outbox_reduction", "tree"),
    *("shared_arrays", "locations", "shm_group", "wait_policy", "wide"),
)
STEPS = {2: 400, 3: 300, 8: 160, 33: 64}
RELAXED = ("memory_order_release", "memory_order_relaxed")


@pytest.mark.parametrize(
    ("sanitizer", "faults", "report"),
    [
        (
            "thread",
            [
                (2, "pairwise.h", *RELAXED),
                (2, "shared_arrays.c", "    if (barrier(group)) return ABORTED;\n", ""),
                (33, "outbox_reduction.c", "step && wait_for_step(group, next, step)", "0"),
            ],
            "data race",
        ),
        (
            "address",
            [
                (
                    2,
                    "pairwise.c",
                    "length - smaller(length, at))",
                    "length - smaller(length, at) + 4)",
                ),
                (33, "outbox_reduction.c", "result, slice.bytes)", "result, slice.bytes + 4)"),
            ],
            "overflow",
        ),
    ],
    ids=["thread", "address"],
)
def test_it_is_clean_and_a_fault_would_show(tmp_path, sanitizer, faults, report):
    folder = shutil.copytree(ROOT / "allreduce_bench/native", tmp_path / "native")
    shutil.copy(Path(__file__).with_name("ranks_as_threads.c"), folder)
    compiler = f"cc -std=gnu11 -g1 -pthread -fsanitize={sanitizer}".split()

    def compile_(*names, level="-O1"):
        run([*compiler, level, "-c", *(f"{name}.c" for name in names)], cwd=folder).ok()

    def build(*names):
        compile_(*names)
        run([*compiler, *folder.glob("*.o"), "-o", "ranks"], cwd=folder).ok()

    def on(ranks):
        # At 33 ranks, the caches have 15, 15 and 3 of them.
        localities = [Locality(cache=str(rank // 15)) for rank in range(ranks)]
        layout = [ranks, STEPS[ranks], *build_tree(localities, 8), *number_caches(localities)]
        # The sanitizers cannot map their shadow memory under some kernels' randomization.
        return run(f"setarch --addr-no-randomize {folder}/ranks {' '.join(map(str, layout))}", HALT)

    compile_("reduce", level="-Og")  # -O1 takes twice as long over its 128 kernels
    build("ranks_as_threads", *SOURCES)
    for ranks in STEPS:
        finished = on(ranks).ok()
        assert (finished.out, finished.err) == ("0\n", "")

    for ranks, name, right, wrong in faults:
        source, stem = (folder / name).read_text(), Path(name).stem
        (folder / name).write_text(source.replace(right, wrong))
        build(stem)
        assert report in on(ranks).err, name
        (folder / name).write_text(source)
        compile_(stem)
