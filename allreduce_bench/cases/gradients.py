"""Which of a checkpoint's tensors have gradients, judged by name as its files do not say."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from allreduce_bench.cases import checkpoints
from allreduce_bench.cases.checkpoints import TensorHeader
from allreduce_bench.cases.hugging_face import CONFIG, short_name
from allreduce_bench.errors import BadInput
from allreduce_bench.text import one_line
from allreduce_bench.units import counted

# Each pattern matches whole dotted parts at the end of a name.
_BUFFERS = (
    # batch norm's statistics in PyTorch, Keras, Paddle and Flax
    r"(running|moving)_(mean|var|variance)|num_batches_tracked|_mean|_variance|batch_stats\..*",
    # masks
    r"masked_bias|(causal|attn|attention|weight|bias)_mask|tril",
    # positions
    r"(original_)?inv_freq|(cos|sin)_cached|freqs_(cis|cos|sin)|rope\.freqs|_float_tensor",
    r"(position|token_type)_ids|relative_position_index|relative_coords_table",
    r"embed_positions\.weights|pos_encoder\.pe",
    # constants of BART and similar models, and of audio models
    r"final_logits_bias|mel_filters|mel_scale\.fb|spectrogram\.window",
    # quantization
    r"(weight|input|output|act|kv)_scale(_inv|_2|_ub)?|scale_(weight|input)|weight\._scale",
    r"(\w+_)?zero_point|SCB|_amax|(activation_post_process|weight_fake_quant)\..*",
    r"(weight|act|fc)_scaling_factor|(weight|bias)_integer",
    # codebooks that follow a moving average
    r"cluster_(size|usage)|embed_(avg|sum)|codebook\.(embed|inited|initialized)",
    # spectral norm's vectors, and the balancing of experts
    r"weight_u|weight\.\d+\._[uv]|e_score_correction_bias|expert_bias",
)
_BUFFER = re.compile(rf"(?:^|\.)(?:{'|'.join(_BUFFERS)})$")
_PACKED = re.compile(r"(?:^|\.)(?:qweight|weight_packed|W_q|\w+_proj_blocks|weight\.absmax)$")
_WEIGHT = re.compile(r"(?:^|\.)(?:weight|kernel|weight\._data)$")
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|embed_in|wte|word_embeddings|shared)\.weight$")
_HEAD = re.compile(r"(?:^|\.)(?:lm_head|embed_out|(?:lm_head|predictions)\.decoder)\.weight$")
_HEAD_BIAS = re.compile(r"(.*(?:lm_head|predictions))\.decoder\.bias")
_SHARED_EMBEDDING = re.compile(r"(?:en|de)coder\.embed_tokens\.weight$")


def checkpoint_gradients(path: Path, say: Callable[[str], None]) -> tuple[str, list[int]]:
    """Return the model's name and its gradients' element counts, and `say` what was left out."""
    files, stored = checkpoints.read_checkpoint(path)
    folder = path if path.is_dir() else path.parent
    name = path.name if files == [path] else short_name(str(folder))
    # Keras writes layer/kernel:0.
    tensors = {re.sub(r":\d+$", "", key).replace("/", "."): t for key, t in stored.items()}
    if len(tensors) < len(stored):
        tensors = stored
    if packed := next((key for key in tensors if _is_packed(key, tensors[key])), None):
        raise BadInput(
            f"{path} is quantized, and packed weights such as {packed!r} do not show their "
            f"gradients' shapes. Give the model's {CONFIG}, or its unquantized checkpoint"
        )
    buffers = [key for key in tensors if _is_buffer(key, tensors)]
    copies = _tied_copies(tensors, folder / CONFIG)
    left_out = {*buffers, *copies}
    counts = [_real_element_count(tensor) for key, tensor in tensors.items() if key not in left_out]
    if not any(counts):
        raise BadInput(f"{path} holds no floating-point weights. Give a model's weights file")
    notes = []
    if files != [path]:
        notes.append(f"read all {len(files)} shards" if files[1:] else f"read {files[0].name}")
    elif others := checkpoints.numbered_siblings(path):
        notes.append(f"read only this file, so if {others[0].name} holds more of it, merge them")
    for keys, kind in ((buffers, "buffer"), (copies, "tied weight")):
        if keys:
            notes.append(f"left out {counted(len(keys), kind)}, such as {keys[0][:80]}")
    if notes:
        say(one_line(f"{name}: {'; '.join(notes)}"))
    return name, [count for count in counts if count]


def _real_element_count(tensor: TensorHeader) -> int:
    return math.prod(tensor.shape) * (2 if tensor.dtype == "C64" else 1)


def _is_integer(tensor: TensorHeader) -> bool:
    return tensor.dtype.startswith(("I", "U", "BOOL"))


def _is_integer_weight(name: str, tensor: TensorHeader) -> bool:
    return _is_integer(tensor) and len(tensor.shape) > 1 and bool(_WEIGHT.search(name))


def _is_packed(name: str, tensor: TensorHeader) -> bool:
    """Return whether an element holds several weights. int8 and fp8 weights keep their shapes."""
    return bool(_PACKED.search(name)) or (_is_integer_weight(name, tensor) and tensor.dtype != "I8")


def _is_buffer(name: str, tensors: Mapping[str, TensorHeader]) -> bool:
    """Return whether the tensor is not trained, such as a mask or a running statistic."""
    tensor = tensors[name]
    if _is_integer(tensor):  # indices and counters
        return not _is_integer_weight(name, tensor)
    if _BUFFER.search(name):
        return True
    # The rest are parameters in other models, so their shapes or their neighbours decide.
    last = name.rpartition(".")[2]
    module = name.removesuffix(last)
    if last in ("bias", "mask"):
        side = tensor.shape[-1] if tensor.shape else 0
        is_attention = last == "mask" or module.endswith(("attn.", "attention."))
        return is_attention and side > 1 and tensor.shape in ([side] * 2, [1, 1, side, side])
    if last in ("q_scale", "k_scale", "v_scale", "prob_scale"):
        return math.prod(tensor.shape) == 1
    if last in ("scale", "scales"):
        weight = tensors.get(f"{module}weight")
        is_quantized = weight is not None and weight.dtype.startswith(("F8", "F4", "I8"))
        return is_quantized or f"{module}zero_point" in tensors
    return last == "weight_v" and f"{module}weight_u" in tensors


def _tied_copies(tensors: Mapping[str, TensorHeader], config: Path) -> list[str]:
    """List the extra names of tied weights, which have one gradient but may be stored twice."""
    shapes = {key: tensor.shape for key, tensor in tensors.items() if _EMBEDDING.search(key)}
    copies = [
        key
        for key, shape in shapes.items()
        if _SHARED_EMBEDDING.search(key)
        and shapes.get(_SHARED_EMBEDDING.sub("shared.weight", key)) == shape
    ]
    biases = filter(None, map(_HEAD_BIAS.fullmatch, tensors))
    copies += [bias[0] for bias in biases if f"{bias[1]}.bias" in tensors]
    heads = [key for key in tensors if _HEAD.search(key) and tensors[key].shape in shapes.values()]
    settings = checkpoints.read_json(config) if heads and config.is_file() else None
    if isinstance(settings, dict) and settings.get("tie_word_embeddings") is True:
        return copies + heads
    return copies
