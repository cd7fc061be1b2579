"""A million steps of the shared-memory all-reduce, each on new inputs and each checked."""

from benchmarks.harness import OPEN_MPI, Targets, launch

STEPS = 1_000_000


def soak(targets: Targets, launches: int) -> None:
    for ranks in (2, 3, 5) * launches:
        mpirun = [OPEN_MPI / "mpirun", "-np", ranks, "--oversubscribe", "--bind-to", "none"]
        finished = launch([*mpirun, OPEN_MPI / "python", "-m", "tests.programs.soak", STEPS])
        right = int(finished.output.split()[-1])
        what = f"steps right on all {ranks} ranks / {STEPS:,}, in {finished.seconds:.0f} s"
        targets.hold(what, right / STEPS, 1)
