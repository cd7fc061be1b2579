"""The `install-horovod` command."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from allreduce_bench.errors import EXIT_OK, BadInput
from allreduce_bench.frameworks.horovod_build import VERSION, build_and_install, check_prerequisites

_CHECK_ALLREDUCE = ("-m", "allreduce_bench", "-np", "2", "--backend", "horovod", "--sizes", "1K")
_CHECK_NCCL = "from allreduce_bench.frameworks import loading; assert loading.horovod_has_nccl()"


def run(args: Namespace) -> int:
    """Build, install and check Horovod, unless one that works is already installed."""
    checks = [_CHECK_ALLREDUCE, ("-c", _CHECK_NCCL)] if args.nccl else [_CHECK_ALLREDUCE]
    if not args.force and find_spec("horovod") and all(map(_python_succeeds, checks)):
        print("Horovod is installed and passes its 2-rank check. Use --force to rebuild it")
        return EXIT_OK
    check_prerequisites(args.nccl)
    build_and_install(args.nccl, partial(print, flush=True))
    print("Checking on 2 ranks", flush=True)
    if not _python_succeeds(_CHECK_ALLREDUCE, quiet=False):
        raise BadInput("Horovod was built, but fails its check. Run `doctor` to see why")
    print(f"Horovod {VERSION} is installed")
    return EXIT_OK


def _python_succeeds(arguments: Sequence[str], quiet: bool = True) -> bool:
    return subprocess.run([sys.executable, *arguments], capture_output=quiet).returncode == 0
