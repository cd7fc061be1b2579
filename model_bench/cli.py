"""The `model-bench` command."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from allreduce_bench.cli.main import guarded
from allreduce_bench.cli.options import Parser
from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.loading import horovod_missing, load_tensorflow, tensorflow_missing
from allreduce_bench.host.limits import cpu_quota
from allreduce_bench.job.base import Job, Run
from allreduce_bench.job.launching import run_job
from allreduce_bench.measure.runner import require_backend
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.world.base import SharedRefusal
from allreduce_bench.world.launchers import GLOO, Launcher
from model_bench import options
from model_bench.catalog import STRATEGIES


class Train(Job):
    command = ("model_bench",)
    row_type = TrainingRow
    wants_all_cores = True
    needs_threads = True

    @staticmethod
    def parser() -> Parser:
        return options.make_parser()

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        settings = self._settings = options.settings_from(args)
        entries = [STRATEGIES[name] for name in settings.strategies]
        if all(entry.has_towers for entry in entries):
            self.default_ranks = 1
        elif any(entry.has_servers for entry in entries):
            self.default_ranks = max(2, settings.num_ps + 1)
        elif settings.resize_schedule:
            self.default_ranks = max(workers for _, workers in settings.resize_schedule)

    def check_ranks(self, ranks: int) -> None:
        options.check_ranks(self._settings, ranks)
        needs_horovod = self._settings.backend == "horovod"
        if problem := (horovod_missing() if needs_horovod else tensorflow_missing()):
            raise BadInput(problem)

    def check_outputs(self) -> None:
        super().check_outputs()
        for folder in filter(None, (self._settings.checkpoint_dir, self._settings.profile)):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise BadInput(
                    f"cannot write into {folder}: {error.strerror}. Choose another folder"
                ) from None

    def before_joining(self, launcher: Launcher) -> None:
        if self._settings.no_cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        if launcher.name == GLOO:
            # Joining runs TensorFlow, which fixes its threads before the ranks can compare notes.
            cores = min(len(os.sched_getaffinity(0)), cpu_quota())
            threads = max(1, int(cores // launcher.local_size))
            load_tensorflow()
            from model_bench.keras.resources import set_threads

            set_threads(threads, overlaps=launcher.local_size < launcher.size)

    def run(self, run: Run) -> int:
        settings, world = self._settings, run.world
        needing_mpi = [name for name in settings.strategies if STRATEGIES[name].needs_mpi]
        if world.comm is None and (needing_mpi or settings.is_elastic):
            what = needing_mpi[0] if needing_mpi else "resizing"
            raise SharedRefusal(
                f"{what} needs MPI, and `horovodrun --gloo` starts none. Leave out --gloo"
            )
        world.progress.enter("the loading of TensorFlow", slow=True)
        if settings.backend:
            require_backend(settings.backend, world)
        world.together(load_tensorflow)
        from model_bench.session import Session

        return Session(settings, run).train()


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(partial(run_job, Train), argv)
