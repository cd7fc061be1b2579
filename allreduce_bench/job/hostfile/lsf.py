"""LSF's host lists. Most look like typing errors, so the whole file decides how to read them."""

import re
from collections.abc import Sequence

from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile.entries import is_key

_VARIABLE = re.compile(r"^(export |declare -x )?LSB_(MCPU_)?HOSTS=")
_NAME = re.compile(r"[A-Za-z][\w.-]*")
_ADDRESS = re.compile(r"\d+(\.\d+){3}")
_BJOBS_ITEM = re.compile(r"(?:(\d+)\*)?([A-Za-z][\w.-]*)")
# A task's host and CPUs, and then its NUMA nodes and memory policy if it has one.
_TASK = re.compile(r"([\w.-]+) (\d+(?:,\d+)*)( \d+(?:,\d+)* [12])?")


def split_line(line: str, is_only_line: bool, warnings: list[str]) -> list[str]:
    """Split `a 4 b 2`, `a a b` or `4*a:2*b` into entries. Any other line is one entry."""
    if "*" in line:
        items = [_BJOBS_ITEM.fullmatch(item) for item in re.split("[: ]", line)]
        if all(items):
            return [f"{item[2]} slots={item[1] or 1}" for item in items if item]
    if not is_only_line:
        return [line]
    line = _VARIABLE.sub("", line) or line
    words = line.split()
    if len(words) > 1 and _are_hosts(words):
        if len(set(words)) == len(words):
            warnings.append(
                f"its only line is read as {len(words)} hosts of one slot each, as in LSF's "
                "LSB_HOSTS. If that is wrong, write one host per line, such as: gpu01 slots=4"
            )
        return words
    names, counts = words[::2], words[1::2]
    if len(names) > 1 and _are_hosts(names) and all(map(str.isdecimal, counts)):
        if len(counts) < len(names):
            raise BadInput(f"{names[-1][:80]} has no slots after it. Write pairs, such as: a 4 b 2")
        return [f"{name} slots={count}" for name, count in zip(names, counts, strict=True)]
    return [line]


def _are_hosts(words: Sequence[str]) -> bool:
    """Return whether all are names or all are addresses. A mix is one host, as in /etc/hosts."""
    are_names = all(_NAME.fullmatch(word) and not is_key(word) for word in words)
    are_queues = any(word.endswith(".q") for word in words)
    return (are_names and not are_queues) or all(map(_ADDRESS.fullmatch, words))


def is_affinity_file(lines: Sequence[str], warnings: list[str]) -> bool:
    """Return whether this is LSB_AFFINITY_HOSTFILE, in which `host 4` is one task on CPU 4."""
    if not all(map(_TASK.fullmatch, lines)):
        return False
    tasks = [line.split() for line in lines]
    if any(len(task) > 2 or "," in task[1] for task in tasks):
        return True
    # With one CPU per task, some host must be repeated, and never with the same number.
    if len({task[0] for task in tasks}) == len(tasks) or len(set(lines)) < len(lines):
        return False
    if any(task[1] == "0" for task in tasks):
        return True
    warnings.append(
        "the numbers after a repeated host are added up as slots. If they are CPUs, as in "
        "LSF's LSB_AFFINITY_HOSTFILE, give LSB_DJOB_HOSTFILE instead"
    )
    return False
