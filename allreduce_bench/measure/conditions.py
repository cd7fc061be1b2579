"""The conditions that can change a job's speed, and that have no column of their own."""

from collections.abc import Iterable
from functools import lru_cache

from allreduce_bench.backends.registry import backend_record
from allreduce_bench.world import World


def conditions(world: World, backend: str, packages: Iterable[str] = ()) -> dict[str, object]:
    """Return the versions and settings for the `parameters` column.

    `packages` names the packages in use besides the backend's own.
    """
    versions = world.facts[0].versions
    used = {name: versions.get(name) for name in (*backend_record(backend).packages, *packages)}
    libraries = world.libraries.get(backend, {})
    if libraries:
        used |= {name: value for name, value in libraries.items() if not name.endswith("_path")}
        used |= world.facts[0].gpu_driver
    return _job_conditions(world) | used


@lru_cache(1)
def _job_conditions(world: World) -> dict[str, object]:
    """Return the conditions that all backends share: MPI, cores and libraries' settings."""
    facts = world.facts
    found: dict[str, object] = {
        "mpi": _distinct(rank.versions["mpi"] for rank in facts) if world.thread_level else None,
        "thread_level": world.thread_level,
        "cores": _distinct(str(len(rank.cores)) for rank in facts),
    }
    for name in {name for rank in facts for name in rank.settings}:
        found[name] = _distinct(rank.settings.get(name, "unset") for rank in facts)
    return found


def _distinct(values: Iterable[str]) -> str:
    """Join the distinct values with `|`, so that ranks which differ show all of theirs."""
    return "|".join(sorted(set(values)))
