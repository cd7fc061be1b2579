"""GPT and BERT in Keras, with the same layers as those in the torch package."""

from typing import Any

from model_bench.catalog import TransformerConfig
from model_bench.keras.runtime import Tensor, keras

layers = keras.layers
_INITIAL_STDDEV = 0.02


def _initializer() -> Any:
    return keras.initializers.RandomNormal(stddev=_INITIAL_STDDEV)


class _Embeddings(layers.Layer):  # type: ignore[misc,name-defined]
    """Token and position embeddings. With `scores`, the token table is the output projection."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.tokens = self.add_weight(
            (config.vocabulary, config.width), _initializer(), name="embeddings"
        )
        self.positions = self.add_weight((config.positions, config.width), _initializer())
        self.bias = (
            self.add_weight((config.vocabulary,), "zeros") if config.is_bidirectional else None
        )

    def call(self, values: Tensor, scores: bool = False) -> Tensor:
        ops = keras.ops
        if not scores:
            return ops.take(self.tokens, values, axis=0) + self.positions[: values.shape[1]]
        logits = ops.matmul(values, ops.transpose(self.tokens))
        return logits if self.bias is None else logits + self.bias


def build_transformer(config: TransformerConfig, length: int) -> Any:
    embeddings, inputs = _Embeddings(config), [keras.Input((length,), dtype="int32")]
    hidden = embeddings(inputs[0])
    if config.is_bidirectional:
        inputs.append(keras.Input((length,), dtype="int32"))
        hidden = _layer_norm(hidden + layers.Embedding(2, config.width, _initializer())(inputs[1]))
    hidden = layers.Dropout(config.dropout)(hidden)
    for _ in range(config.layers):
        for sublayer in (_attention, _feed_forward):
            change = sublayer(config, hidden if config.is_bidirectional else _layer_norm(hidden))
            hidden += layers.Dropout(config.dropout)(change)
            hidden = _layer_norm(hidden) if config.is_bidirectional else hidden
    if config.is_bidirectional:
        hidden = _dense(config.width, "gelu")(hidden)
    logits = embeddings(_layer_norm(hidden), scores=True)
    return keras.Model(inputs if config.is_bidirectional else inputs[0], logits)


def _attention(config: TransformerConfig, hidden: Tensor) -> Tensor:
    attention = layers.MultiHeadAttention(
        config.heads,
        config.width // config.heads,
        dropout=config.dropout,
        kernel_initializer=_initializer(),
    )
    return attention(hidden, hidden, use_causal_mask=not config.is_bidirectional)


def _feed_forward(config: TransformerConfig, hidden: Tensor) -> Tensor:
    return _dense(config.width)(_dense(4 * config.width, "gelu")(hidden))


def _dense(width: int, activation: str | None = None) -> Any:
    return layers.Dense(width, activation, kernel_initializer=_initializer())


def _layer_norm(hidden: Tensor) -> Tensor:
    return layers.LayerNormalization(epsilon=1e-5)(hidden)
