"""The C of the collectives under ThreadSanitizer and AddressSanitizer."""

import shutil
from pathlib import Path

import pytest

from tests.support.running import ROOT, run

pytestmark = pytest.mark.slow

HALT = {"TSAN_OPTIONS": "halt_on_error=1"}
SOURCES = ("alltoallv", "collectives", "shm_group", "wait_policy")


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        ("thread", ("shm_group.h", "memory_order_release", "memory_order_relaxed"), "data race"),
        (
            "address",
            ("collectives.c", "length - smaller(length, at))", "length - smaller(length, at) + 4)"),
            "overflow",
        ),
    ],
)
def test_it_is_clean_and_a_fault_would_show(tmp_path, sanitizer, fault, report):
    folder = shutil.copytree(ROOT / "allreduce_bench/native", tmp_path / "native")
    shutil.copy(Path(__file__).with_name("ranks_as_threads.c"), folder)
    compiler = f"cc -std=gnu11 -g1 -pthread -fsanitize={sanitizer}".split()

    def compile_(*names, level="-O1"):
        run([*compiler, level, "-c", *(f"{name}.c" for name in names)], cwd=folder).ok()

    def build(*names):
        compile_(*names)
        run([*compiler, *folder.glob("*.o"), "-o", "ranks"], cwd=folder).ok()

    def on(ranks):
        # The sanitizers cannot map their shadow memory under some kernels' randomization.
        return run(f"setarch --addr-no-randomize {folder}/ranks {ranks} 300", HALT)

    compile_("reduce", level="-Og")  # -O1 takes twice as long over its 128 kernels
    build("ranks_as_threads", *SOURCES)
    for ranks in (2, 3, 5):
        finished = on(ranks).ok()
        assert (finished.out, finished.err) == ("0\n", "")

    name, right, wrong = fault
    (folder / name).write_text((folder / name).read_text().replace(right, wrong))
    build("alltoallv", "collectives")
    assert report in on(2).err
