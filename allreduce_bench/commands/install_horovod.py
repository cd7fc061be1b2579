"""The `install-horovod` command."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from allreduce_bench.errors import EXIT_OK, BadInput
from allreduce_bench.frameworks.horovod_build import VERSION, build_and_install, check_prerequisites

_CHECK = ("-m", "allreduce_bench", "-np", "2", "--backend", "horovod", "--sizes", "1K")
_HAS_NCCL = (
    "-c",
    "from allreduce_bench.frameworks import loading; assert loading.horovod_has_nccl()",
)


def run(args: Namespace) -> int:
    may_keep = not args.force and find_spec("horovod") is not None
    if may_keep and _works(_CHECK, quiet=True) and (not args.nccl or _works(_HAS_NCCL, quiet=True)):
        print("Horovod is installed and passes its 2-rank check. Use --force to rebuild it")
        return EXIT_OK
    check_prerequisites(args.nccl)
    build_and_install(args.nccl, partial(print, flush=True))
    print("Checking on 2 ranks", flush=True)
    if not _works(_CHECK, quiet=False):
        raise BadInput("Horovod was built, but fails its check. Run `doctor` to see why")
    print(f"Horovod {VERSION} is installed")
    return EXIT_OK


def _works(arguments: Sequence[str], quiet: bool) -> bool:
    return subprocess.run([sys.executable, *arguments], capture_output=quiet).returncode == 0
