"""What a run prints: Horovod's lines, KungFu's RESULT, and comments of our own."""

from collections.abc import Iterator

from allreduce_bench.results.console import result_line
from allreduce_bench.results.rows import TrainingRow
from allreduce_bench.units import format_bytes
from model_bench.catalog import STRATEGIES
from model_bench.datasets import Dataset, Shape
from model_bench.settings import Settings


def header_lines(
    row: TrainingRow, job: str, settings: Settings, shape: Shape, data: Dataset | None
) -> Iterator[str]:
    yield f"Model: {row.model}"
    yield f"Batch size: {row.batch_size}"
    yield f"Number of {str(row.device).upper()}s: {row.workers}"
    yield f"# {job}"
    used = {
        "framework": row.framework,
        "strategy": row.strategy,
        "backend": row.backend,
        "servers": row.num_ps,
        "fusion": row.fusion,
        "compression": row.compression,
        "optimizer": row.optimizer,
        "learning rate": settings.effective_learning_rate,
        "execution": row.execution,
        "precision": row.precision,
        "input": "x".join(map(str, shape)) + (" tokens" if row.sequence_length else ""),
        "gradients": format_bytes(row.gradient_bytes or 0),
        "data": row.data,
        "training samples": data and data.train.size,
        "test samples": data and data.test.size,
        "seed": settings.seed,
    }
    shown = [f"{key} {value}" for key, value in used.items() if value is not None]
    yield "# " + ", ".join(filter(None, [*shown, row.note]))
    for line in data.description() if data else ():
        yield f"# {line}"


def result_lines(row: TrainingRow, device: str) -> Iterator[str]:
    if row.img_sec is None or not row.workers:
        yield f"WRONG: {row.note}"
        return
    yield f"Img/sec per {device}: {_format_rate(row.img_sec, row.img_sec_1p96sd, 1)}"
    total = _format_rate(row.img_sec, row.img_sec_1p96sd, row.workers)
    yield f"Total img/sec on {row.workers} {device}(s): {total}"
    if row.tokens_sec is not None:
        rate, spread = row.tokens_sec, row.tokens_sec_1p96sd
        yield f"Tokens/sec per {device}: {_format_rate(rate, spread, 1)}"
        total = _format_rate(rate, spread, row.workers)
        yield f"Total tokens/sec on {row.workers} {device}(s): {total}"
    attributes = {"np": row.np, "bs": row.batch_size, "model": row.model, "strategy": row.strategy}
    defaults = {"framework": "keras", "precision": "fp32", "sequence_length": None}
    attributes |= {key: getattr(row, key) for key in defaults if getattr(row, key) != defaults[key]}
    yield result_line(row.img_sec, row.img_sec_1p96sd, attributes)
    is_asynchronous = STRATEGIES[row.strategy].is_asynchronous
    extras = {
        "total by the wall clock {:.1f} img/sec": row.wall_img_sec if is_asynchronous else None,
        "broadcast {:.1f} ms": row.broadcast_ms,
        "resize {:.1f} ms": row.resize_ms,
        "step {:.1f} ms": row.step_ms,
        "of which waiting for input {:.1f} ms": row.input_wait_ms,
        "staleness {:.2f} updates": row.staleness,
        "replica distance {:.2g}": row.replica_distance or None,
        "weights equal on all workers": row.replica_distance == 0 or None,
    }
    yield "# " + ", ".join(
        text.format(value) for text, value in extras.items() if value is not None
    )


def _format_rate(rate: float, spread: float | None, workers: int) -> str:
    digits = rate_decimals(rate)
    shown = f"{workers * rate:.{digits}f}"
    return shown if spread is None else f"{shown} +-{workers * spread:.{digits}f}"


def rate_decimals(rate: float) -> int:
    """Return the decimals to print: one as in Horovod, or three for a rate below 1."""
    return 1 if rate >= 1 else 3
