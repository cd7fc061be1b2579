"""Builds the extension, runs each part on its ranks, and saves what it saw in a folder.

Arguments name the only parts to run.
"""

import json
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from tests.programs.gpu_check.absent import tolerate_absent_packages

NATIVE = Path(__file__).resolve().parents[3] / "allreduce_bench" / "native"
SECONDS = 570


def build_extension():
    """Compile the extension in place. This needs no setuptools, which a bare machine may lack."""
    built, flags = NATIVE / "building.so", ["-std=gnu11", "-O3", "-fvisibility=hidden", "-shared"]
    flags += ["-fPIC", "-DPy_LIMITED_API=0x030A0000", f"-I{sysconfig.get_path('include')}"]
    sources, target = sorted(NATIVE.glob("*.[ch]")), NATIVE / "_native.abi3.so"
    if target.exists() and all(path.stat().st_mtime < target.stat().st_mtime for path in sources):
        return "PASS", ["it is up to date"]
    command = [os.environ.get("CC", "cc"), *flags, *NATIVE.glob("*.c"), "-o", built]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return "FAIL", (getattr(error, "stderr", "") or str(error)).splitlines()[-10:]
    built.replace(target)
    return "PASS", ["built in place"]


def main(folder, only):
    deadline, outcomes = time.monotonic() + SECONDS, {}
    folder.mkdir(parents=True, exist_ok=True)

    def report(part, status, lines):
        outcomes[part] = {"status": status, "lines": lines}
        print(f"{status:9}{part}", *(f"{'':11}{line}" for line in lines), sep="\n", flush=True)
        (folder / "outcomes.json").write_text(json.dumps(outcomes, indent=1))

    report("the C extension", *build_extension())
    tolerate_absent_packages()
    from allreduce_bench.devices.driver import load_driver
    from allreduce_bench.errors import BadInput
    from tests.programs.gpu_check.launching import run_parts
    from tests.programs.gpu_check.parts import PARTS

    if unknown := set(only) - PARTS.keys():
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from: {', '.join(map(repr, PARTS))}")
    try:
        gpus = load_driver().gpu_count
    except BadInput as error:
        report("finding a GPU", "FAIL", [str(error)])
    else:
        if gpus == 1:
            print(
                "Where two ranks share the one GPU, they use sockets, and times say nothing of it"
            )
        for name in PARTS.keys() - set(only or PARTS):
            outcomes[name] = {"status": "NOT RUN", "lines": ["it was not asked for"]}
        for ranks in dict.fromkeys(part.ranks(gpus) for part in PARTS.values()):
            names = [name for name, part in PARTS.items() if part.ranks(gpus) == ranks]
            names = [name for name in names if name not in outcomes]
            run_parts(names, ranks, gpus, folder, deadline, report)
    statuses = {outcome["status"] for outcome in outcomes.values()}
    verdict = "FAIL" if "FAIL" in statuses else "INCOMPLETE" if "NOT RUN" in statuses else "PASS"
    print(f"What it saw is in {folder}\n{verdict}")
    return verdict != "PASS"


if __name__ == "__main__":
    sys.exit(main(Path(os.environ.get("OUT") or "out", "gpu-check"), sys.argv[1:]))
