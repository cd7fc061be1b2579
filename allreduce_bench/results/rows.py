"""The rows of result files. A field is a CSV column, and None is an empty cell."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime, timezone
from functools import lru_cache
from typing import ClassVar
from uuid import uuid4

from allreduce_bench.text import one_line

THIS_TOOL = "allreduce-bench"
MEASURED_STATUSES = ("ok", "unchecked")
STATUSES = (*MEASURED_STATUSES, "wrong", "unsupported", "skipped")
ALL_COLLECTIVES = "all"  # the `collective` of the row that totals a replay
TOO_SMALL = "the smallest size here is"  # starts the note of a size that holds no element
SESSION_SECONDS = 6 * 3600  # Runs that are further apart are not part of the same nightly job.


@dataclass(kw_only=True, slots=True)
class Row:
    """The base of all rows. They have slots, so that a million of them fit in memory."""

    SCHEMA: ClassVar[str]

    run_id: str

    @classmethod
    def columns(cls) -> list[str]:
        # A trailing underscore only keeps a field's name apart from a Python keyword.
        return ["schema", *(field.name.rstrip("_") for field in fields(cls))]

    def cells(self) -> dict[str, object]:
        """Return the row's values by column name."""
        values = [self.SCHEMA, *(getattr(self, field.name) for field in fields(self))]
        return dict(zip(self.columns(), values, strict=True))


@dataclass(kw_only=True, slots=True)
class BenchmarkRow(Row):
    """The columns that the collective benchmark, the training benchmark and `replay` share."""

    timestamp: str | None = None
    label: str | None = None
    source: str = THIS_TOOL
    backend: str
    device: str | None = None
    np: int
    hosts: int | None = None
    fusion: str | None = None
    oversubscribed: bool | None = None
    status: str
    note: str | None = None


@dataclass(kw_only=True, slots=True)
class CollectiveRow(BenchmarkRow):
    SCHEMA = "collective/1"

    collective: str
    algorithm_requested: str | None = None
    algorithm: str | None = None
    buffers: str | None = None
    workload: str = "sweep"
    tensors: int | None = None
    size_bytes: int | None = None
    dtype: str | None = None
    op: str | None = None
    in_place: bool | None = None
    timing: str | None = None
    loop: str | None = None
    steps: int | None = None
    time_us: float | None = None
    statistic: str | None = None
    time_min_us: float | None = None
    time_p99_us: float | None = None
    time_mean_us: float | None = None
    algbw_gb_s: float | None = None
    busbw_gb_s: float | None = None
    equivalent_gib_s: float | None = None
    equivalent_mean_gib_s: float | None = None
    equivalent_1p96sd_gib_s: float | None = None
    parameters: str | None = None
    group: int | None = None
    groups: int | None = None
    skew: float | None = None
    traffic: str | None = None
    compute: str | None = None
    busiest_rank: int | None = None
    busiest_bytes: int | None = None
    overlap: float | None = None
    compute_slowdown: float | None = None
    mpi_tests: int | None = None
    overlap_with_tests: float | None = None
    join_ms: float | None = None
    startup_ms: float | None = None
    host_names: str | None = None  # of an imported run, with commas between them

    def surveyed_hosts(self) -> str | None:
        """Return `host_names` if the run was on one host or a pair, as in a survey of hosts."""
        return self.host_names if (self.hosts or 0) <= 2 else None

    def add_note(self, note: str) -> None:
        self.note = f"{self.note}; {note}" if self.note else note


@dataclass(kw_only=True, slots=True)
class TrainingRow(BenchmarkRow):
    SCHEMA = "training/1"

    model: str
    strategy: str
    optimizer: str | None = None
    workers: int | None = None
    num_ps: int | None = None
    batch_size: int | None = None
    image_size: int | None = None
    compression: str | None = None
    execution: str | None = None
    data: str | None = None
    phase: int | None = None
    pass_: int | None = None
    iters: int | None = None
    img_sec: float | None = None
    img_sec_1p96sd: float | None = None
    img_sec_ci95: float | None = None
    total_img_sec: float | None = None
    gradient_bytes: int | None = None
    broadcast_ms: float | None = None
    step_ms: float | None = None
    compute_ms: float | None = None
    exposed_comm_ms: float | None = None
    input_wait_ms: float | None = None
    resize_ms: float | None = None
    efficiency: float | None = None
    staleness: float | None = None
    replica_distance: float | None = None
    loss: float | None = None
    accuracy: float | None = None
    wall_img_sec: float | None = None
    parameters: str | None = None
    framework: str | None = None
    sequence_length: int | None = None
    precision: str | None = None
    tokens_sec: float | None = None
    tokens_sec_1p96sd: float | None = None
    gather_ms: float | None = None
    reduce_ms: float | None = None


@dataclass(kw_only=True, slots=True)
class ReplayRow(BenchmarkRow):
    SCHEMA = "replay/1"

    trace: str
    collective: str  # or ALL_COLLECTIVES
    dtype: str | None = None
    group_size: int | None = None
    trace_group_size: int | None = None
    calls: int
    size_bytes: int
    time_us: float | None = None
    trace_time_us: float | None = None
    trace_steps: int | None = None
    passes: int | None = None
    parameters: str | None = None
    time_per_step_us: float | None = None
    layout: str | None = None  # this and the rest are `plan`'s
    dimension: str | None = None
    group_stride: int | None = None
    memory_bytes: int | None = None
    bubble: float | None = None
    step_low_us: float | None = None
    step_high_us: float | None = None


@dataclass(kw_only=True, slots=True)
class LinkRow(Row):
    SCHEMA = "links/1"

    src: str
    dst: str
    size_bytes: int | None = None
    latency_us: float | None = None
    gb_s: float | None = None
    timestamp: str | None = None
    label: str | None = None
    backend: str | None = None
    rail: str | None = None
    pairs: str | None = None  # `all` or `sampled`
    retransmitted: float | None = None


@dataclass(kw_only=True, slots=True)
class SampleRow(Row):
    SCHEMA = "samples/1"

    case: str
    rank: int
    step: int
    time_us: float


ROW_TYPES: dict[str, type[Row]] = {
    row_type.SCHEMA: row_type
    for row_type in (CollectiveRow, TrainingRow, ReplayRow, LinkRow, SampleRow)
}


def new_run_id() -> str:
    # The letter keeps a spreadsheet from reading an id such as 12e34 as a number.
    return "r" + uuid4().hex[:12]


def now() -> str:
    """Return the current time, as the `timestamp` column holds it."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def parse_timestamp(timestamp: str | None) -> datetime | None:
    """Return the time in UTC, or None if the cell is empty or a spreadsheet has rewritten it."""
    try:
        found = datetime.fromisoformat(str(timestamp).replace("Z", "+00:00"))
    except ValueError:
        return None
    return found.replace(tzinfo=found.tzinfo or timezone.utc).astimezone(timezone.utc)


def unix_time(row: Row) -> float:
    """Return when the row was measured, or 0 if that is unknown, as in older releases' rows."""
    found = parse_timestamp(getattr(row, "timestamp", None))
    return found.timestamp() if found else 0.0


def format_parameters(parameters: Mapping[str, object]) -> str | None:
    """Format a `parameters` cell: other settings that affect speed, as sorted `name=value;...`."""
    pairs = sorted((name, str(value)) for name, value in parameters.items() if value is not None)
    escaped = (f"{name}={one_line(value).replace(';', '%3B')}" for name, value in pairs)
    return ";".join(escaped) or None


@lru_cache(4096)
def parse_parameters(text: str | None) -> Mapping[str, str]:
    pairs = (pair.partition("=") for pair in (text or "").split(";") if pair.strip())
    return {name.strip(): value.strip() for name, _, value in pairs}
