"""Open MPI, whose `tuned` collectives take one algorithm for every size from variables.

They can also read rules by size from a file, but Open MPI has no way to stop a rank that lacks it.
"""

import os
import re
import subprocess
from typing import NamedTuple

from allreduce_bench.errors import BadInput
from allreduce_bench.frameworks.mpi_library import find_program
from allreduce_bench.tune.choices import Candidate, RulesByCollective
from allreduce_bench.tune.libraries.base import (
    ANY_COLLECTIVE,
    MPI_NAMES,
    Mpi,
    Site,
    general_setting,
)
from allreduce_bench.units import KIB, MIB, format_bytes

_PREFIX = "OMPI_MCA_"
_SWITCH = "coll_tuned_use_dynamic_rules"  # Without it, `tuned` ignores any choice of algorithm.
_SEGMENT = 128 * KIB
_TUNED_IN_HAN = "3"  # the number by which HAN knows the `tuned` component
_HAN_COLLECTIVES = ("allgather", "allreduce", "barrier", "bcast", "gather", "reduce", "scatter")


def _safe(name: str, number: int, segment: int = 0) -> Candidate:
    """Return the candidate for the algorithm that Open MPI knows by this number."""
    return Candidate(f"{name} by {format_bytes(segment)}" if segment else name, (number, segment))


def _unsafe(name: str, number: int, segment: int = 0) -> Candidate:
    """Return the same as `_safe`, for an algorithm that needs --builtin-ops-only."""
    return _safe(name, number, segment)._replace(needs_builtin_ops=True)


# An unsafe reduction combines the ranks out of order. The other unsafe algorithms take it for
# granted that every rank passes the same datatype and count.
_ALGORITHMS = {
    "allreduce": [
        _unsafe("ring", 4),
        _unsafe("segmented ring", 5, MIB),
        _safe("rabenseifner", 6),
        _safe("recursive doubling", 3),
        _safe("reduce and broadcast", 2),
        _safe("linear", 1),
    ],
    "broadcast": [
        _unsafe("pipeline", 3, _SEGMENT),
        _unsafe("chain", 2, _SEGMENT),
        _unsafe("scatter and ring", 9),
        _unsafe("scatter and allgather", 8),
        _unsafe("split binary tree", 4, _SEGMENT),
        _unsafe("binary tree", 5, _SEGMENT),
        _safe("binomial", 6),
        _safe("k-nomial", 7),
        _safe("linear", 1),
    ],
    "reduce": [
        _unsafe("pipeline", 3, _SEGMENT),
        _unsafe("chain", 2, _SEGMENT),
        _safe("rabenseifner", 7),
        _unsafe("binary tree", 4, _SEGMENT),
        _unsafe("binomial", 5),
        _safe("linear", 1),
    ],
    "allgather": [
        _safe("ring", 4),
        _safe("neighbor exchange", 5),
        _safe("bruck", 2),
        _safe("recursive doubling", 3),
        _safe("linear", 1),
    ],
    "reduce_scatter": [
        _safe("recursive halving", 3),
        _safe("butterfly", 4),
        _safe("recursive doubling", 2),
        _safe("linear", 1),
    ],
    "alltoall": [
        _safe("pairwise", 2),
        _safe("linear", 1),
        _unsafe("bruck", 3),
        _safe("linear sync", 4),
    ],
    "gather": [_safe("linear", 1), _safe("binomial", 2), _safe("linear sync", 3)],
    "scatter": [_safe("linear", 1), _safe("binomial", 2), _safe("non-blocking", 3)],
    "barrier": [
        _safe("recursive doubling", 3),
        _safe("bruck", 4),
        _safe("tree", 6),
        _safe("linear", 1),
        _safe("double ring", 2),
    ],
}


class _McaParameter(NamedTuple):
    value: str
    is_set_by_user: bool  # in the environment or in one of Open MPI's files


class OpenMpi(Mpi):
    name = "Open MPI"
    algorithm_pattern = rf"{_PREFIX}coll_tuned_{ANY_COLLECTIVE}_algorithm(_segmentsize)?"
    variable_pattern = (
        rf"{algorithm_pattern}|{Mpi.COMMON_PATTERN}|{_PREFIX}({_SWITCH}|smsc"
        r"|coll_han_\w+_dynamic_global_communicator_module|btl_vader_single_copy_mechanism"
        r"|btl_(vader|sm|tcp)_(eager_limit|rndv_eager_limit|max_send_size|sndbuf|rcvbuf))"
    )

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._parameters = _read_mca_parameters()
        self._require_tuned_component()
        self._refuse_inactive_choices()

    def candidates(self, collective: str) -> list[Candidate]:
        return _ALGORITHMS.get(collective, [])

    def shared_memory_candidates(self) -> list[Candidate]:
        if self.release >= (5, 0):
            component, two_copies = "sm", {f"{_PREFIX}smsc": "^cma,knem,xpmem"}
        else:
            component, two_copies = "vader", {f"{_PREFIX}btl_vader_single_copy_mechanism": "none"}
        eager = {f"{_PREFIX}btl_{component}_eager_limit": 32 * KIB}
        return [
            general_setting("a shared-memory eager limit of 32 KiB", 4 * KIB, **eager),
            general_setting("no single-copy mechanism", 4 * KIB, **two_copies),
        ]

    def network_candidates(self) -> list[Candidate]:
        def tcp_variables(size: int, *names: str) -> dict[str, int]:
            return {f"{_PREFIX}btl_tcp_{name}": size for name in names}

        eager = tcp_variables(MIB, "eager_limit", "rndv_eager_limit", "max_send_size")
        buffers = tcp_variables(4 * MIB, "sndbuf", "rcvbuf")
        return [
            general_setting("a TCP eager limit of 1 MiB", 32 * KIB, **eager),
            general_setting("socket buffers of 4 MiB", 32 * KIB, **buffers),
            *super().network_candidates(),
        ]

    def is_set_by_user(self, variable: str) -> bool:
        parameter = self._parameters.get(variable.removeprefix(_PREFIX))
        return super().is_set_by_user(variable) or bool(parameter and parameter.is_set_by_user)

    def settings(self, rules: RulesByCollective) -> dict[str, str]:
        parameters = {}
        for collective, (rule,) in rules.items():
            name, (number, segment) = MPI_NAMES[collective], rule.candidate.values
            parameters[_SWITCH] = "1"
            parameters[f"coll_tuned_{name}_algorithm"] = str(number)
            if collective != "barrier":
                parameters[f"coll_tuned_{name}_algorithm_segmentsize"] = str(segment)
            # HAN outranks `tuned` between hosts, so it is told to hand this one collective over.
            if self.release >= (5, 0) and self.site.hosts > 1 and name in _HAN_COLLECTIVES:
                parameters[f"coll_han_{name}_dynamic_global_communicator_module"] = _TUNED_IN_HAN
        return {f"{_PREFIX}{name}": value for name, value in parameters.items()}

    def _parameter_value(self, name: str) -> str:
        parameter = self._parameters.get(name)
        return parameter.value if parameter else os.environ.get(f"{_PREFIX}{name}", "")

    def _require_tuned_component(self) -> None:
        components = self._parameter_value("coll")
        if components and ("tuned" in components) == components.startswith("^"):
            raise BadInput(
                "Open MPI's `tuned` collectives are off, and only they let us choose algorithms. "
                "Allow them in OMPI_MCA_coll or Open MPI's parameter files"
            )

    def _refuse_inactive_choices(self) -> None:
        """Refuse algorithms that are set but inactive, since env.sh would activate them."""
        if self._parameter_value(_SWITCH) in ("1", "true"):
            return
        for name, parameter in self._parameters.items():
            is_choice = re.fullmatch(r"coll_tuned_(\w+_algorithm|dynamic_rules_filename)", name)
            if is_choice and parameter.value not in ("", "ignore"):
                raise BadInput(
                    f"Open MPI's {name} is set, but has no effect while {_SWITCH} is off, and "
                    "env.sh would turn that on. Remove it from the environment or from Open "
                    "MPI's parameter files"
                )


def _read_mca_parameters() -> dict[str, _McaParameter]:
    """Ask Open MPI for its parameters, which may come from the environment or from its files."""
    program = find_program("ompi_info")
    if not program:
        return {}
    command = [program, "--param", "all", "all", "--level", "9", "--parsable"]
    listed = subprocess.run(command, capture_output=True, text=True).stdout
    pattern = r':param:(\w+):value:"?(.*?)"?\n.*:param:\1:source:(.*)'
    return {
        name: _McaParameter(value, source != "default")
        for name, value, source in re.findall(pattern, listed)
    }
