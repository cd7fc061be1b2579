"""What can change a job's speed and is not among its row's other columns."""

from collections.abc import Iterable
from functools import lru_cache

from allreduce_bench.backends.registry import record_of
from allreduce_bench.world import World


def conditions(world: World, backend: str, packages: Iterable[str] = ()) -> dict[str, object]:
    """For the `parameters` column. `packages` are those in use beside the backend's."""
    versions = world.facts[0].versions
    used = {name: versions.get(name) for name in (*record_of(backend).packages, *packages)}
    libraries = world.libraries.get(backend, {})
    if libraries:
        used |= {name: value for name, value in libraries.items() if not name.endswith("_path")}
        used["nvidia-driver"] = versions.get("nvidia-driver")
    return _of_the_job(world) | used


@lru_cache(1)
def _of_the_job(world: World) -> dict[str, object]:
    facts = world.facts
    found: dict[str, object] = {
        "mpi": _each(rank.versions["mpi"] for rank in facts) if world.thread_level else None,
        "thread_level": world.thread_level,
        "cores": _each(str(len(rank.cores)) for rank in facts),
    }
    for name in {name for rank in facts for name in rank.settings}:
        found[name] = _each(rank.settings.get(name, "unset") for rank in facts)
    return found


def _each(values: Iterable[str]) -> str:
    """Where ranks differ, all of their values."""
    return "|".join(sorted(set(values)))
