"""Rank 0's variables and optimizer state, in one .npz that is replaced atomically."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.results.files import replace_file
from model_bench.settings import Settings
from model_bench.trainer import Trainer

_FILE = "checkpoint.npz"
_FORMAT = "checkpoint/1"
_OWN_FLAG, _START_FLAG = "--checkpoint-dir", "--start-from"


@dataclass(frozen=True)
class CheckpointPosition:
    """What a checkpoint records about its training, and how many passes that has done."""

    model: str
    optimizer: str
    seed: int
    passes: int
    format: str = _FORMAT
    # Checkpoints of the first release lack these three.
    strategy: str | None = None
    data: str | None = None
    data_digest: str | None = None


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint that a run starts from. `is_own` means that it is in --checkpoint-dir."""

    folder: Path
    position: CheckpointPosition
    is_own: bool


def find_start(settings: Settings) -> StartingPoint | None:
    """Return the checkpoint in --checkpoint-dir, or else the one in --start-from, or None."""
    own, other = settings.checkpoint_dir, settings.start_from
    if own and (position := read_position(own)):
        return StartingPoint(own, position, is_own=True)
    if not other:
        return None
    if not (position := read_position(other, _START_FLAG)):
        raise BadInput(f"there is no {other / _FILE}. Give --start-from a checkpoint's folder")
    return StartingPoint(other, position, is_own=False)


def require_same_training(start: StartingPoint, settings: Settings, digest: str | None) -> None:
    """Refuse a run that would replace the checkpoint without continuing its training."""
    saved = start.position
    # The first release did not record its data, but passes imply that the data was real.
    was_real = bool(saved.data_digest or (saved.passes and not saved.data))
    if was_real and not digest:
        problem = f"was trained on {saved.data or 'real data'}, and this run has random data"
        remedy = "Add --data-dir"
    elif digest and saved.data and not was_real:
        problem = f"was trained on random data, and this run has {settings.data_name}"
        remedy = "Leave out --data-dir"
    elif saved.data and saved.data_digest != digest:
        problem = f"was trained on {saved.data}, and this run has {settings.data_name}"
        if saved.data == settings.data_name:
            problem = f"was trained on a {saved.data} with other contents than this run's"
        remedy = "Give --data-dir the same data"
    elif was_real and saved.passes and not settings.num_passes:
        # Such a run would also train on the samples that the passes held out for testing.
        problem = "was trained in whole passes, and this run is not"
        remedy = "Add --num-passes"
    else:
        return
    raise BadInput(
        f"{start.folder / _FILE} {problem}, so it was left as it is. {remedy} to resume it, "
        f"or start from its weights with --start-from {start.folder} and another --checkpoint-dir"
    )


def back_up_if_data_unknown(folder: Path, saved: CheckpointPosition | None) -> Path | None:
    """Copy a checkpoint that does not record its data, and return the path of the copy."""
    if not saved or saved.data or not (folder / _FILE).exists():
        return None
    content = (folder / _FILE).read_bytes()
    copy = folder / f"original-{sha256(content).hexdigest()[:8]}" / _FILE
    copy.parent.mkdir(exist_ok=True)
    replace_file(copy, content)
    return copy


def save(
    folder: Path,
    position: CheckpointPosition,
    state: Sequence[Array],
    replaces: CheckpointPosition | None,
) -> None:
    """Write the checkpoint. Refuse if the folder holds one other than `replaces`."""
    if read_position(folder) not in (None, replaces):
        raise _unusable(folder, "was written by another run while this one trained", _OWN_FLAG)
    content = io.BytesIO()
    np.savez(content, *state, bookmark=json.dumps(asdict(position)))
    replace_file(folder / _FILE, content.getvalue())


def read_position(folder: Path, flag: str = _OWN_FLAG) -> CheckpointPosition | None:
    """Return the metadata of the checkpoint in `folder`, or None if there is none."""
    if not (folder / _FILE).exists():
        return None
    with _open_archive(folder, flag) as archive:
        position = CheckpointPosition(**json.loads(str(archive["bookmark"])))
    if position.format != _FORMAT:
        raise _unusable(folder, "is from a later release", flag)
    return position


def restore(start: StartingPoint, current: CheckpointPosition, trainer: Trainer) -> None:
    """Load the checkpoint into this rank's trainer, or refuse it if it does not fit."""
    folder, saved, flag = start.folder, start.position, _OWN_FLAG if start.is_own else _START_FLAG
    if (saved.model, saved.optimizer) != (current.model, current.optimizer):
        raise _unusable(folder, f"was saved for {saved.model} with {saved.optimizer}", flag)
    with _open_archive(folder, flag) as archive:
        values = [archive[f"arr_{index}"] for index in range(len(archive) - 1)]
    if [value.shape for value in values] != [value.shape for value in trainer.snapshot()]:
        raise _unusable(folder, "has variables of other shapes than this model's", flag)
    if not all(np.isfinite(value).all() for value in values):
        raise _unusable(folder, "holds values that are not finite", flag)
    trainer.restore(values)


def strategy_difference(saved: CheckpointPosition, current: CheckpointPosition) -> str | None:
    """Return a warning's text if the checkpoint's strategy is unknown or not this run's."""
    if saved.strategy is None:
        return "does not say which data and strategy it was trained with"
    if saved.strategy != current.strategy:
        return f"was trained with {saved.strategy}, not {current.strategy}"
    return None


@contextmanager
def _open_archive(folder: Path, flag: str) -> Iterator[Mapping[str, Array]]:
    try:
        with np.load(folder / _FILE) as archive:
            yield archive
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise _unusable(folder, f"cannot be read ({first_line(error)})", flag) from None


def _unusable(folder: Path, problem: str, flag: str) -> BadInput:
    """Return the error for a checkpoint that this run can neither use nor replace."""
    return BadInput(f"{folder / _FILE} {problem}, and was left as it is. Use another {flag}")
