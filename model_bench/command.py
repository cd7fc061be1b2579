"""Training as a job."""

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
from model_bench.framework_choice import with_framework
from model_bench.keras import loading as keras_loading
from model_bench.session import Session
from model_bench.torch import loading as torch_loading

_LOADING = {"keras": keras_loading, "torch": torch_loading}


class Train(Job):
    command = ("model_bench",)
    row_type = TrainingRow
    wants_all_cores = True
    prefers_threads = True

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        installed = {name for name, loading in _LOADING.items() if loading.is_installed()}
        settings = with_framework(options.settings_from(args), bool(args.framework), installed)
        self._settings, self._loading = settings, _LOADING[settings.framework]
        self.thread_level = settings.least_thread_level
        entries = [STRATEGIES[name] for name in settings.strategies]
        if all(entry.has_towers for entry in entries):
            self.default_ranks = 1
        elif any(entry.has_servers for entry in entries):
            self.default_ranks = max(2, settings.num_ps + 1)
        elif settings.resize_schedule:
            self.default_ranks = max(workers for _, workers in settings.resize_schedule)

    def check_ranks(self, ranks: int) -> None:
        options.check_ranks(self._settings, ranks)
        if problem := self._loading.why_missing(self._settings):
            raise BadInput(problem)

    def check_varied(self, variables: Sequence[str]) -> None:
        settings = self._settings
        if "HOROVOD_FUSION_THRESHOLD" in variables and (settings.fuse or settings.fusion_size):
            flag = "--fuse" if settings.fuse else "--fusion-size"
            raise BadInput(f"{flag} fixes the buckets that --vary would change. Give only one")

    def before_joining(self, launcher: Launcher) -> None:
        if self._settings.no_cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        if launcher.rank == 0:
            for folder in filter(None, (self._settings.checkpoint_dir, self._settings.profile)):
                _make_folder(folder)
        self._loading.before_joining(self._settings, launcher)

    def run(self, run: Run) -> None:
        settings, world = self._settings, run.world
        for name in settings.strategies:
            if STRATEGIES[name].needs_mpi:
                world.require_mpi(name)
        if settings.is_elastic:
            world.require_mpi("resizing")
        world.progress.enter(f"the loading of {self._loading.NAME}", slow=True)
        if settings.backend:
            require_backend(settings.backend, world)
        Session(settings, run, self._loading.load(settings, world)).train()


def _make_folder(folder: Path) -> None:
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
