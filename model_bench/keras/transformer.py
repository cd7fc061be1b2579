"""GPT and BERT, as the torch package builds them."""

from typing import Any

from model_bench.catalog import Transformer
from model_bench.keras.framework import Tensor, keras

layers = keras.layers
_INITIAL_DEVIATION = 0.02


def _random() -> Any:
    return keras.initializers.RandomNormal(stddev=_INITIAL_DEVIATION)


class _Embeddings(layers.Layer):  # type: ignore[misc,name-defined]
    """Of tokens and their positions. The same table then scores the outputs."""

    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        self.tokens = self.add_weight((shape.vocabulary, shape.width), _random(), name="embeddings")
        self.positions = self.add_weight((shape.positions, shape.width), _random())
        self.bias = self.add_weight((shape.vocabulary,), "zeros") if shape.is_masked else None

    def call(self, values: Tensor, scores: bool = False) -> Tensor:
        ops = keras.ops
        if not scores:
            return ops.take(self.tokens, values, axis=0) + self.positions[: values.shape[1]]
        logits = ops.matmul(values, ops.transpose(self.tokens))
        return logits if self.bias is None else logits + self.bias


def transformer(shape: Transformer, length: int) -> Any:
    embeddings, inputs = _Embeddings(shape), [keras.Input((length,), dtype="int32")]
    hidden = embeddings(inputs[0])
    if shape.is_masked:
        inputs.append(keras.Input((length,), dtype="int32"))
        hidden = _normalized(hidden + layers.Embedding(2, shape.width, _random())(inputs[1]))
    hidden = layers.Dropout(shape.dropout)(hidden)
    for _ in range(shape.layers):
        for part in (_attention, _feed_forward):
            change = part(shape, hidden if shape.is_masked else _normalized(hidden))
            hidden += layers.Dropout(shape.dropout)(change)
            hidden = _normalized(hidden) if shape.is_masked else hidden
    if shape.is_masked:
        hidden = _dense(shape.width, "gelu")(hidden)
    logits = embeddings(_normalized(hidden), scores=True)
    return keras.Model(inputs if shape.is_masked else inputs[0], logits)


def _attention(shape: Transformer, hidden: Tensor) -> Tensor:
    attention = layers.MultiHeadAttention(
        shape.heads, shape.width // shape.heads, dropout=shape.dropout, kernel_initializer=_random()
    )
    return attention(hidden, hidden, use_causal_mask=not shape.is_masked)


def _feed_forward(shape: Transformer, hidden: Tensor) -> Tensor:
    return _dense(shape.width)(_dense(4 * shape.width, "gelu")(hidden))


def _dense(width: int, activation: str | None = None) -> Any:
    return layers.Dense(width, activation, kernel_initializer=_random())


def _normalized(hidden: Tensor) -> Tensor:
    return layers.LayerNormalization(epsilon=1e-5)(hidden)
