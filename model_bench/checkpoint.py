"""Rank 0's variables and optimizer state, in one .npz that is replaced atomically."""

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from allreduce_bench.cases.dtypes import Array
from allreduce_bench.errors import BadInput, first_line
from allreduce_bench.results.files import remove_drafts, replace_file
from model_bench.trainer import Trainer

_NAME = "checkpoint.npz"
_FORMAT = "checkpoint/1"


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


def save(folder: Path, position: CheckpointPosition, state: Sequence[Array]) -> None:
    content = io.BytesIO()
    np.savez(content, *state, bookmark=json.dumps(asdict(position)))
    replace_file(folder / _NAME, content.getvalue())


def read_position(folder: Path) -> CheckpointPosition | None:
    remove_drafts(folder / _NAME)
    if not (folder / _NAME).exists():
        return None
    try:
        with np.load(folder / _NAME) as archive:
            position = CheckpointPosition(**json.loads(str(archive["bookmark"])))
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise _refusal(folder, f"cannot be read ({first_line(error)})") from None
    if position.format != _FORMAT:
        raise _refusal(folder, "is from a later release")
    return position


def restore(
    folder: Path, saved: CheckpointPosition, wanted: CheckpointPosition, trainer: Trainer
) -> None:
    if (saved.model, saved.optimizer) != (wanted.model, wanted.optimizer):
        raise _refusal(folder, f"is of {saved.model} with {saved.optimizer}")
    try:
        with np.load(folder / _NAME) as archive:
            values = [archive[f"arr_{index}"] for index in range(len(archive.files) - 1)]
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise _refusal(folder, f"cannot be read ({first_line(error)})") from None
    if [value.shape for value in values] != [value.shape for value in trainer.snapshot()]:
        raise _refusal(folder, "has variables of other shapes")
    if not all(np.isfinite(value).all() for value in values):
        raise _refusal(folder, "holds values that are not finite")
    trainer.restore(values)


def differences(saved: CheckpointPosition, wanted: CheckpointPosition) -> list[str]:
    """What makes the rest of this run another experiment than its beginning."""
    if saved.strategy is None:
        return ["does not say which data and strategy it was trained with"]
    found = []
    if saved.strategy != wanted.strategy:
        found.append(f"was trained with {saved.strategy}, not {wanted.strategy}")
    if saved.data_digest != wanted.data_digest:
        other = "other data of that name" if saved.data == wanted.data else saved.data
        found.append(f"was trained on {other}, not on this {wanted.data}")
    return found


def _refusal(folder: Path, problem: str) -> BadInput:
    return BadInput(
        f"{folder / _NAME} {problem}, and was left as it is. Use another --checkpoint-dir"
    )
