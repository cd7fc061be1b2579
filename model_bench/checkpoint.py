"""Rank 0's variables and optimizer state, in one .npz that is replaced atomically."""

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.results.files import replace_file
from model_bench.settings import Settings
from model_bench.trainer import Trainer

_NAME = "checkpoint.npz"
_FORMAT = "checkpoint/1"
_OWN_FLAG, _OTHER_FLAG = "--checkpoint-dir", "--start-from"


@dataclass(frozen=True)
class CheckpointPosition:
    model: str
    optimizer: str
    seed: int
    passes: int
    format: str = _FORMAT
    # The first release saved none of these.
    strategy: str | None = None
    data: str | None = None
    data_digest: str | None = None


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run starts from. It is the run's own if the run will replace it."""

    folder: Path
    position: CheckpointPosition
    is_own: bool


def find_start(settings: Settings) -> Start | None:
    own, other = settings.checkpoint_dir, settings.start_from
    if own and (position := read_position(own)):
        return Start(own, position, is_own=True)
    if not other:
        return None
    if not (position := read_position(other, _OTHER_FLAG)):
        raise BadInput(f"there is no {other / _NAME}. Give --start-from a checkpoint's folder")
    return Start(other, position, is_own=False)


def require_same_training(start: Start, settings: Settings, data_digest: str | None) -> None:
    """Refuse a run that would replace the checkpoint without continuing its training."""
    saved = start.position
    # The first release did not record its data, but only real data has passes.
    was_real = bool(saved.data_digest or (saved.passes and not saved.data))
    if was_real and not data_digest:
        problem = f"was trained on {saved.data or 'real data'}, and this run has random data"
        remedy = "Add --data-dir"
    elif data_digest and saved.data and not was_real:
        problem = f"was trained on random data, and this run has {settings.data_name}"
        remedy = "Leave out --data-dir"
    elif saved.data and saved.data_digest != data_digest:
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
        f"{start.folder / _NAME} {problem}, so it was left as it is. {remedy} to go on with it, or "
        f"use another --checkpoint-dir, with --start-from {start.folder} to start from its weights"
    )


def keep_if_of_unknown_data(folder: Path, saved: CheckpointPosition | None) -> Path | None:
    """Copy a checkpoint that cannot show whether this run continues it, and return the copy."""
    if not saved or saved.data or not (folder / _NAME).exists():
        return None
    content = (folder / _NAME).read_bytes()
    copy = folder / f"original-{sha256(content).hexdigest()[:8]}" / _NAME
    copy.parent.mkdir(exist_ok=True)
    replace_file(copy, content)
    return copy


def save(
    folder: Path,
    position: CheckpointPosition,
    state: Sequence[Array],
    replaces: CheckpointPosition | None,
) -> None:
    """`replaces` is the checkpoint that this run last read or wrote in the folder."""
    if read_position(folder) not in (None, replaces):
        raise _refusal(folder, "was written by another run while this one trained", _OWN_FLAG)
    content = io.BytesIO()
    np.savez(content, *state, bookmark=json.dumps(asdict(position)))
    replace_file(folder / _NAME, content.getvalue())


def read_position(folder: Path, flag: str = _OWN_FLAG) -> CheckpointPosition | None:
    if not (folder / _NAME).exists():
        return None
    try:
        with np.load(folder / _NAME) as archive:
            position = CheckpointPosition(**json.loads(str(archive["bookmark"])))
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise _refusal(folder, f"cannot be read ({first_line(error)})", flag) from None
    if position.format != _FORMAT:
        raise _refusal(folder, "is from a later release", flag)
    return position


def restore(start: Start, wanted: CheckpointPosition, trainer: Trainer) -> None:
    folder, saved, flag = start.folder, start.position, _OWN_FLAG if start.is_own else _OTHER_FLAG
    if (saved.model, saved.optimizer) != (wanted.model, wanted.optimizer):
        raise _refusal(folder, f"is of {saved.model} with {saved.optimizer}", flag)
    try:
        with np.load(folder / _NAME) as archive:
            values = [archive[f"arr_{index}"] for index in range(len(archive.files) - 1)]
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise _refusal(folder, f"cannot be read ({first_line(error)})", flag) from None
    if [value.shape for value in values] != [value.shape for value in trainer.snapshot()]:
        raise _refusal(folder, "has variables of other shapes", flag)
    if not all(np.isfinite(value).all() for value in values):
        raise _refusal(folder, "holds values that are not finite", flag)
    trainer.restore(values)


def difference(saved: CheckpointPosition, wanted: CheckpointPosition) -> str | None:
    """Say what may make the rest of this run another experiment than its beginning."""
    if saved.strategy is None:
        return "does not say which data and strategy it was trained with"
    if saved.strategy != wanted.strategy:
        return f"was trained with {saved.strategy}, not {wanted.strategy}"
    return None


def _refusal(folder: Path, problem: str, flag: str) -> BadInput:
    return BadInput(f"{folder / _NAME} {problem}, and was left as it is. Use another {flag}")
