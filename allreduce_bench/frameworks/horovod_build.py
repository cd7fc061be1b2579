"""Building Horovod's last release against whichever TensorFlow is installed."""

import os
import re
import sys
import tarfile
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen, run

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks import mpi_library
from allreduce_bench.frameworks.loading import INSTALL_HOROVOD
from allreduce_bench.frameworks.mpi_library import INSTALL_MPI, find_program

Report = Callable[[str], None]
VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
_BUILD_TOOLS = ("setuptools<80", "wheel", "cmake<4", "packaging")
# This file has only the opt-in XLA GPU ops, and includes headers that TensorFlow has dropped.
_XLA_OPS = "horovod/tensorflow/xla_mpi_ops.cc"
# horovodrun imports TensorFlow to see what was built, and mutes Python's stderr but not C++'s.
_BUILD_CHECK = "horovod/common/util.py"
_MUTE_PYTHON = "sys.stderr = open(os.devnull, 'w')"
# TensorFlow no longer exports this function, which a build for GPUs calls.
_GPU_OPS = "horovod/tensorflow/mpi_ops.cc"
_STREAM_DECLARATION = re.compile(
    r"// Forward declaration of AsGpuStreamValue.*?(?=#endif // HAVE_GPU)", re.DOTALL
)
_STREAM_DEFINITION = """#include "xla/stream_executor/stream.h"
namespace stream_executor::gpu {
static GpuStreamHandle AsGpuStreamValue(Stream* stream) {
  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);
}
}
"""
_IMPORT_CHECK = "from allreduce_bench.frameworks.loading import load_horovod; load_horovod()"
_PERCENT_BUILT = re.compile(r"\[\s*(\d+)%\]")


def check_prerequisites(with_nccl: bool) -> None:
    missing = []
    if find_spec("tensorflow") is None:
        missing.append("TensorFlow. Run: pip install tensorflow")
    if not find_program(*(os.environ.get("CXX") or "c++").split()[:1]):
        missing.append("a C++ compiler. Install g++, or name one in CXX")
    if not find_program("make"):
        missing.append("make. Install it with your system's package manager")
    if not find_program("mpicxx"):
        missing.append(f"MPI's mpicxx. {INSTALL_MPI}")
    if with_nccl and not (find_program("nvcc") or os.environ.get("HOROVOD_CUDA_HOME")):
        missing.append("the CUDA toolkit, for --nccl. Put nvcc on PATH or set HOROVOD_CUDA_HOME")
    if missing:
        raise BadInput("building Horovod needs " + "; and ".join(missing))


def build_and_install(with_nccl: bool, report: Report) -> None:
    """Download, patch, build and install Horovod, and pass each stage's name to `report`."""
    with tempfile.TemporaryDirectory(prefix="horovod-") as folder:
        work = Path(folder)
        tools = work / "tools"
        report("Fetching the build tools")
        # Kept apart, so that the old versions do not replace the environment's own.
        _pip(["install", "--target", str(tools), *_BUILD_TOOLS], report)
        environment = _build_environment(tools, with_nccl)

        report(f"Fetching Horovod {VERSION} and checking its hash")
        pinned = work / "horovod.txt"
        pinned.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        from_source = ["--no-deps", "--no-build-isolation"]
        fetch = ["download", "--no-binary=horovod", "--require-hashes", "-r", str(pinned)]
        _pip([*fetch, *from_source, "-d", folder], report, environment)
        with tarfile.open(work / f"horovod-{VERSION}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(work)
        source = work / f"horovod-{VERSION}"
        _patch_source(source)

        report("Compiling, which takes a few minutes")
        _pip(["wheel", "-v", *from_source, "-w", folder, str(source)], report, environment)
        report("Installing")
        wheel = str(next(work.glob("horovod-*.whl")))
        _pip(["install", "--target", str(work / "trial"), wheel], report)
        _check_build_imports(work / "trial")
        _pip(["install", "--force-reinstall", "--no-deps", wheel], report)
        _pip(["install", wheel], report)


def _check_build_imports(folder: Path) -> None:
    """Import a new build before it replaces one that works. Only that finds a missing symbol."""
    command, environment = [sys.executable, "-c", _IMPORT_CHECK], _environment_importing(folder)
    trial = run(command, env=environment, capture_output=True, text=True)
    if trial.returncode:
        last_line = trial.stderr.strip().rpartition("\n")[2]
        cause = last_line.partition("BadInput: ")[2].removesuffix(f". {INSTALL_HOROVOD}")
        raise BadInput(
            f"the new build is not installed, and nothing was changed. {cause or last_line}. Try "
            "another version of TensorFlow"
        )


def _environment_importing(folder: Path) -> dict[str, str]:
    """Return our environment with `folder` first on PYTHONPATH."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


def _patch_source(source: Path) -> None:
    (source / _XLA_OPS).write_text("")
    ops = source / _GPU_OPS
    ops.write_text(_STREAM_DECLARATION.sub(_STREAM_DEFINITION, ops.read_text()))
    check = source / _BUILD_CHECK
    mute_all = f"{_MUTE_PYTHON}; os.dup2(sys.stderr.fileno(), 2)"
    check.write_text(check.read_text().replace(_MUTE_PYTHON, mute_all))


def _build_environment(tools: Path, with_nccl: bool) -> dict[str, str]:
    return _environment_importing(tools) | {
        "PATH": os.pathsep.join([str(tools / "bin"), mpi_library.path_with_interpreter_first()]),
        "MAKEFLAGS": f"-j{min(len(os.sched_getaffinity(0)), 16)}",
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_MPI": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        **({"HOROVOD_GPU_OPERATIONS": "NCCL"} if with_nccl else {}),
    }


def _pip(arguments: list[str], report: Report, env: dict[str, str] | None = None) -> None:
    """Run pip, and report each tenth of a build. If it fails, save its output to a file."""
    lines, tenths_built = [], 0
    command = [sys.executable, "-m", "pip", *arguments]
    with Popen(command, env=env, stdout=PIPE, stderr=STDOUT, text=True, errors="replace") as pip:
        assert pip.stdout is not None
        for line in pip.stdout:
            lines.append(line)
            built = _PERCENT_BUILT.search(line)
            if built and int(built[1]) // 10 > tenths_built:
                tenths_built = int(built[1]) // 10
                report(f"  {built[1]}%")
    if pip.returncode:
        descriptor, log = tempfile.mkstemp(".log", "horovod-")
        with os.fdopen(descriptor, "w") as file:
            file.writelines(lines)
        errors = [line for line in lines if "error" in line.lower()] or lines
        cause = errors[0].strip() if errors else "no output"
        raise BadInput(f"`pip {arguments[0]}` failed: {cause}. The whole log is in {log}")
