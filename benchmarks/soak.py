"""A million mixed collectives in shared memory, each on new inputs and each checked."""

from benchmarks.harness import OPEN_MPI, launch
from benchmarks.report import Report

STEPS = 1_000_000


def soak(report: Report, launches: int) -> None:
    for ranks in (2, 3, 5) * launches:
        mpirun = [OPEN_MPI / "mpirun", "-np", ranks, "--oversubscribe", "--bind-to", "none"]
        finished = launch([*mpirun, OPEN_MPI / "python", "-m", "tests.programs.soak", STEPS])
        right = int(finished.output.split()[-1])
        report.hold(
            f"share of {STEPS:,} steps that are right on all {ranks} ranks", right / STEPS, 1
        )
