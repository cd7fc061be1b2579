"""The `RESULT:` line that ends each of KungFu's benchmarks."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from allreduce_bench.importers.common import NUMBER, Unusable, is_whole, quoted
from allreduce_bench.results.parameters import format_parameters

RESULT = re.compile(
    rf"RESULT: (?P<mean>{NUMBER})(?: (?:\+-|±)(?P<spread>{NUMBER}))?(?P<unit> \(GiB/s\))?"
    r"(?: (?P<json>\{.*\}))?"
)


class Result(NamedTuple):
    mean: float
    spread: float | None
    attributes: dict[str, Any]

    def parameters(self, in_columns: Collection[str]) -> str | None:
        """The attributes that no column holds, such as KungFu's topology."""
        return format_parameters(
            {
                re.sub(r"\W", "_", name): json.dumps(value) if isinstance(value, bool) else value
                for name, value in self.attributes.items()
                if name not in in_columns and value != ""
            }
        )


def parse_result(match: re.Match[str]) -> Result:
    try:
        attributes: dict[str, Any] = json.loads(match["json"] or "")
        counts = [str(attributes.get(key, 1)) for key in ("np", "bs")]
        if not all(is_whole(count) and int(count) for count in counts):
            raise ValueError
    except (ValueError, RecursionError):
        raise Unusable(
            f"the line {quoted(match.string)} is cut short or damaged. Fix or delete it"
        ) from None
    spread = float(match["spread"]) if match["spread"] else None
    return Result(float(match["mean"]), spread, attributes)
