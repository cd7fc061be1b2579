"""The `model-bench` command."""

from collections.abc import Sequence

from allreduce_bench.cli.main import guarded


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(_train, argv, "model_bench")


def _train(argv: Sequence[str]) -> int:
    # Imported under the guard, so that a broken installation does not exit 1 either.
    from allreduce_bench.job import run_job
    from model_bench.command import Train

    return run_job(Train, argv)
