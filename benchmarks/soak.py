"""Many mixed collectives in shared memory, each on new inputs and each checked."""

from benchmarks.harness import OPEN_MPI, launch
from benchmarks.report import Report

STEPS_BY_RANKS = {2: 1_000_000, 3: 1_000_000, 8: 200_000, 33: 50_000}


def soak(report: Report, launches: int) -> None:
    for ranks, steps in [*STEPS_BY_RANKS.items()] * launches:
        mpirun = [OPEN_MPI / "mpirun", "-np", ranks, "--oversubscribe", "--bind-to", "none"]
        finished = launch([*mpirun, OPEN_MPI / "python", "-m", "tests.programs.soak", steps])
        right = int(finished.output.split()[-1])
        report.hold(
            f"share of {steps:,} steps that are right on all {ranks} ranks", right / steps, 1
        )
