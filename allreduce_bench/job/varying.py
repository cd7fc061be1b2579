"""`--vary`: the environment variables that differ between a campaign's launches."""

import csv
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from allreduce_bench.errors import BadInput
from allreduce_bench.host.redaction import redact_value

_MAX_COMBINATIONS = 1000
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*=(.*)", re.ASCII)
_DYNAMIC_RULES = "OMPI_MCA_coll_tuned_use_dynamic_rules"


def parse_vary(flags: Sequence[str]) -> list[dict[str, str]]:
    """Return every combination of the values, or one empty combination if there are no flags."""
    lists: dict[str, list[str]] = {}
    for flag in flags:
        found = _ASSIGNMENT.fullmatch(flag)
        text = found[2] if found and flag.isprintable() else ""
        cells = next(csv.reader([text], skipinitialspace=True))
        values = list(dict.fromkeys(cell.strip() for cell in cells))
        if not found or len(values) < 2:
            raise BadInput(
                f"bad --vary {found[1] if found else 'value'}. Give a variable and at least two "
                "values, such as NCCL_ALGO=Ring,Tree. An empty value unsets the variable. Put a "
                "value that has a comma in double quotes"
            )
        if lists.setdefault(found[1], values) is not values:
            raise BadInput(f"--vary names {found[1]} twice. Give all its values in one list")
    if math.prod(map(len, lists.values())) > _MAX_COMBINATIONS:
        raise BadInput(f"--vary makes over {_MAX_COMBINATIONS} combinations. Give fewer values")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def describe_variables(values: Mapping[str, str]) -> str:
    """Return text such as `A=1 B=unset`, in which values that may be secret are hidden."""
    return " ".join(f"{name}={redact_value(name, values[name]) or 'unset'}" for name in values)


def vary_warnings(names: Sequence[str], mpi_args: str) -> Iterator[str]:
    """Yield each reason why varying these variables may have no effect."""
    arguments = mpi_args.replace("=", " ").split()
    for name in names:
        if name in arguments or name.removeprefix("OMPI_MCA_") in arguments:
            yield f"--mpi-args also sets {name}, which may override --vary. Drop it there"
    has_rules = _DYNAMIC_RULES in {*os.environ, *names} or "use_dynamic_rules" in mpi_args
    if any(re.match(r"OMPI_MCA_coll_tuned_.*_algorithm", n) for n in names) and not has_rules:
        yield f"Open MPI ignores a chosen algorithm without {_DYNAMIC_RULES}=1. Set that too"
