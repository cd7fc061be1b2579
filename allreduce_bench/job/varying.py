"""`--vary`: the settings that a campaign's launches take turns with."""

import csv
import math
import os
import re
from collections.abc import Iterator, Sequence
from itertools import product

from allreduce_bench.errors import BadInput
from allreduce_bench.host.redaction import shown_value

Settings = dict[str, str]  # variables; an empty value is unset

_MOST_SETTINGS = 1000
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*=(.*)", re.ASCII)
_RULES_SWITCH = "OMPI_MCA_coll_tuned_use_dynamic_rules"


def parse_vary(flags: Sequence[str]) -> list[Settings]:
    """Every combination of the values. Without any flag that is one, of no variables."""
    lists: dict[str, list[str]] = {}
    for flag in flags:
        found = _ASSIGNMENT.fullmatch(flag)
        cells = (
            next(csv.reader([found[2]], skipinitialspace=True))
            if found and flag.isprintable()
            else []
        )
        values = list(dict.fromkeys(cell.strip() for cell in cells))
        if not found or len(values) < 2:
            raise BadInput(
                f"bad --vary {found[1] if found else 'value'}. Give a variable and two values or "
                "more, such as NCCL_ALGO=Ring,Tree. An empty value is unset; quote one that holds "
                "a comma"
            )
        if lists.setdefault(found[1], values) is not values:
            raise BadInput(f"--vary names {found[1]} twice. Give all its values in one list")
    if math.prod(map(len, lists.values())) > _MOST_SETTINGS:
        raise BadInput(f"--vary makes more than {_MOST_SETTINGS} combinations. Give fewer values")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def name_settings(settings: Settings) -> str:
    return " ".join(
        f"{name}={shown_value(name, value) or 'unset'}" for name, value in settings.items()
    )


def pitfalls(names: Sequence[str], mpi_args: str) -> Iterator[str]:
    """Why varying these may change nothing."""
    words = mpi_args.replace("=", " ").split()
    for name in names:
        if name in words or name.removeprefix("OMPI_MCA_") in words:
            yield f"--mpi-args also sets {name}, and that may win over --vary. Drop it there"
    has_switch = _RULES_SWITCH in {*os.environ, *names} or "use_dynamic_rules" in mpi_args
    if any(re.match(r"OMPI_MCA_coll_tuned_.*_algorithm", n) for n in names) and not has_switch:
        yield f"Open MPI ignores a chosen algorithm without {_RULES_SWITCH}=1. Set that too"
