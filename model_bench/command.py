"""The job behind `model-bench`: it checks the request, loads a framework and trains."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from allreduce_bench.backends.registry import require_backend
from allreduce_bench.errors import BadInput
from allreduce_bench.job import Job, Run
from allreduce_bench.results.files import STANDARD_OUTPUT
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.world import Launcher
from model_bench import options
from model_bench.catalog import STRATEGIES
from model_bench.framework_choice import choose_framework
from model_bench.keras import loading as keras_loading
from model_bench.session import Session
from model_bench.torch import loading as torch_loading

_LOADERS = {"keras": keras_loading, "torch": torch_loading}


class Train(Job):
    command = ("model_bench",)
    row_type = TrainingRow
    uses_all_cores = True
    needs_gpus = True
    prefers_threads = True

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        installed = {name for name, loader in _LOADERS.items() if loader.is_installed()}
        settings = choose_framework(options.settings_from(args), bool(args.framework), installed)
        self._settings, self._loader = settings, _LOADERS[settings.framework]
        self.thread_level = settings.min_thread_level
        self.uses_gpus = not settings.no_cuda

    def default_ranks(self) -> int:
        settings = self._settings
        strategies = [STRATEGIES[name] for name in settings.strategies]
        if all(strategy.has_towers for strategy in strategies):
            return 1
        if any(strategy.has_servers for strategy in strategies):
            return max(2, settings.num_ps + 1)
        if settings.resize_schedule:
            return max(workers for _, workers in settings.resize_schedule)
        return super().default_ranks()

    def check_ranks(self, ranks: int) -> None:
        options.check_ranks(self._settings, ranks)
        if problem := self._loader.missing_dependency(self._settings):
            raise BadInput(problem)

    def check_varied(self, variables: Sequence[str]) -> None:
        """Refuse to vary a variable that a flag would override."""
        settings = self._settings
        if "HOROVOD_FUSION_THRESHOLD" in variables and (settings.fuse or settings.fusion_size):
            flag = "--fuse" if settings.fuse else "--fusion-size"
            raise BadInput(f"{flag} fixes the buckets that --vary would change. Give only one")

    def before_joining(self, launcher: Launcher) -> None:
        if self._settings.no_cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        if launcher.rank == 0:
            for folder in filter(None, (self._settings.checkpoint_dir, self._settings.profile)):
                _make_writable_folder(folder)
        self._loader.before_joining(self._settings, launcher)

    def run(self, run: Run) -> None:
        settings, world = self._settings, run.world
        for name in settings.strategies:
            if STRATEGIES[name].needs_mpi:
                world.require_mpi(name)
        if settings.is_elastic:
            world.require_mpi("resizing")
        world.progress.enter(f"the loading of {self._loader.NAME}", slow=True)
        if settings.backend:
            require_backend(settings.backend, world)
        Session(settings, run, self._loader.load(settings, world)).train()


def _make_writable_folder(folder: Path) -> None:
    if folder == STANDARD_OUTPUT:
        raise BadInput(
            "a folder cannot be standard output. Give --checkpoint-dir or --profile a name"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(
            f"cannot write into {folder}: {error.strerror}. Choose another folder"
        ) from None
