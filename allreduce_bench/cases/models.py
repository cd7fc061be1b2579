"""Element counts of well-known models' gradients, worked out from their architectures.

Each list holds the trainable tensors of the Keras model (of GPT-2, and of BERT-base with its
pooler), from input to output. The tests compare the image models with Keras.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from allreduce_bench.cases.checkpoints import is_checkpoint
from allreduce_bench.cases.gradients import checkpoint_gradients
from allreduce_bench.cases.hugging_face import is_hugging_face
from allreduce_bench.errors import BadInput, choose

CHECKPOINT = "a .safetensors file, index or folder"
HUGGING_FACE = "a Hugging Face OWNER/NAME, folder or config.json"
_CLASSES = 1000


def _dense(inputs: int, outputs: int) -> list[int]:
    """Return the element counts of a dense layer's kernel and bias."""
    return [inputs * outputs, outputs]


def _resnet_counts(blocks_per_stage: Sequence[int]) -> Iterator[int]:
    def conv(area: int, inputs: int, outputs: int) -> list[int]:
        return [area * inputs * outputs, outputs, outputs, outputs]  # kernel, bias, gamma, beta

    yield from conv(49, 3, 64)
    channels = 64
    for stage, blocks in enumerate(blocks_per_stage):
        width = 64 << stage
        for block in range(blocks):
            yield from conv(1, channels, width) + conv(9, width, width)
            if block == 0:
                yield from conv(1, channels, 4 * width)
            yield from conv(1, width, 4 * width)
            channels = 4 * width
    yield from _dense(channels, _CLASSES)


def _vgg16_counts() -> Iterator[int]:
    channels = 3
    for width in [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6:
        yield from _dense(9 * channels, width)
        channels = width
    yield from _dense(49 * channels, 4096) + _dense(4096, 4096) + _dense(4096, _CLASSES)


def _mobilenet_v2_counts() -> Iterator[int]:
    def conv_bn(kernel: int, outputs: int) -> list[int]:
        return [kernel, outputs, outputs]  # and batch norm's gamma and beta

    yield from conv_bn(9 * 3 * 32, 32) + conv_bn(9 * 32, 32) + conv_bn(32 * 16, 16)
    channels = 16
    for width in [24] * 2 + [32] * 3 + [64] * 4 + [96] * 3 + [160] * 3 + [320]:
        expanded = 6 * channels
        yield from conv_bn(channels * expanded, expanded) + conv_bn(9 * expanded, expanded)
        yield from conv_bn(expanded * width, width)
        channels = width
    yield from conv_bn(channels * 1280, 1280) + _dense(1280, _CLASSES)


def _inception_v3_counts() -> Iterator[int]:
    def branch(channels: int, *layers: tuple[int, int]) -> Iterator[int]:
        """Yield the counts of a chain of convolutions, each given as (kernel area, outputs)."""
        for area, width in layers:
            yield from _dense(area * channels, width)  # a kernel and a beta; no gamma, no bias
            channels = width

    def inception_block(channels: int, *branches: list[tuple[int, int]]) -> Iterator[int]:
        for layers in branches:
            yield from branch(channels, *layers)

    yield from branch(3, (9, 32), (9, 32), (9, 64), (1, 80), (9, 192))
    double_3x3 = [(1, 64), (9, 96), (9, 96)]
    for channels, pooled in ((192, 32), (256, 64), (288, 64)):
        yield from inception_block(
            channels, [(1, 64)], [(1, 48), (25, 64)], double_3x3, [(1, pooled)]
        )
    yield from inception_block(288, [(9, 384)], double_3x3)
    for width in (128, 160, 160, 192):
        single_7x7 = [(1, width), (7, width), (7, 192)]
        double_7x7 = [(1, width), *[(7, width)] * 3, (7, 192)]
        yield from inception_block(768, [(1, 192)], single_7x7, double_7x7, [(1, 192)])
    yield from inception_block(768, [(1, 192), (9, 320)], [(1, 192), (7, 192), (7, 192), (9, 192)])
    for channels in (1280, 2048):
        yield from inception_block(
            channels, [(1, 320)], [(1, 384)], [(1, 448), (9, 384)], [(1, 192)]
        )
        yield from inception_block(384, *[[(3, 384)]] * 4)
    yield from _dense(2048, _CLASSES)


def _bert_base_counts() -> Iterator[int]:
    hidden = 768
    layer_norm = [hidden, hidden]
    yield from [30522 * hidden, 512 * hidden, 2 * hidden, *layer_norm]
    for _ in range(12):
        yield from _dense(hidden, hidden) * 4 + layer_norm
        yield from _dense(hidden, 4 * hidden) + _dense(4 * hidden, hidden) + layer_norm
    yield from _dense(hidden, hidden)


def _gpt2_counts() -> Iterator[int]:
    hidden = 768
    layer_norm = [hidden, hidden]
    yield from [50257 * hidden, 1024 * hidden]
    for _ in range(12):
        yield from layer_norm + _dense(hidden, 3 * hidden) + _dense(hidden, hidden)
        yield from layer_norm + _dense(hidden, 4 * hidden) + _dense(4 * hidden, hidden)
    yield from layer_norm


MODELS: dict[str, Callable[[], Iterator[int]]] = {
    "ResNet50": lambda: _resnet_counts((3, 4, 6, 3)),
    "ResNet101": lambda: _resnet_counts((3, 4, 23, 3)),
    "VGG16": _vgg16_counts,
    "InceptionV3": _inception_v3_counts,
    "MobileNetV2": _mobilenet_v2_counts,
    "BERT-base": _bert_base_counts,
    "GPT-2": _gpt2_counts,
}


def needs_transformers(model: str) -> bool:
    """Return whether listing the tensors of `model` takes the transformers package."""
    return not (_built_in_name(model) or is_checkpoint(_expand_user(model))) and is_hugging_face(
        model
    )


def model_tensors(
    model: str, say: Callable[[str], None] = lambda note: None
) -> tuple[str, list[int]]:
    """Return the name and the gradients' element counts of a built-in model or a checkpoint."""
    name = _built_in_name(model)  # it wins over a folder of that name
    if not name and model and is_checkpoint(_expand_user(model)):
        return checkpoint_gradients(_expand_user(model), say)
    try:
        name = name or choose("model", model, MODELS)
    except BadInput as error:
        raise BadInput(f"{error}; or give {CHECKPOINT}, or {HUGGING_FACE}") from None
    return name, list(MODELS[name]())


def _built_in_name(model: str) -> str | None:
    names = {name.lower(): name for name in MODELS} | {"bert": "BERT-base"}
    return names.get(model.strip().lower())


def _expand_user(model: str) -> Path:
    return Path(os.path.expanduser(model))  # noqa: PTH111  (Path's raises for an unknown user)
