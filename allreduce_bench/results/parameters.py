"""The `parameters` column: what else can change the speed, as sorted `name=value;...`."""

from collections.abc import Mapping
from functools import lru_cache

from allreduce_bench.text import one_line


def format_parameters(parameters: Mapping[str, object]) -> str | None:
    pairs = sorted((name, str(value)) for name, value in parameters.items() if value is not None)
    return (
        ";".join(f"{name}={one_line(value).replace(';', '%3B')}" for name, value in pairs) or None
    )


@lru_cache(4096)
def parse_parameters(text: str | None) -> Mapping[str, str]:
    pairs = (pair.partition("=") for pair in (text or "").split(";") if pair.strip())
    return {name.strip(): value.strip() for name, _, value in pairs}
