"""The `encode` step of the next-token task: it cuts texts into windows, and drops nothing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.preprocessing.encoders import DEFAULT_TOKENS, Encoder
from keras_models.preprocessing.tokenizer import BytePairTokenizer, ByteTokenizer
from keras_models.tasks.registry import TASKS


class Windows(NamedTuple):
    x: tf.Tensor  # int32 [windows, length]: the tokens that are read, padded with `end`
    y: tf.Tensor  # int32 [windows, length, 2]: each next token and its bytes, which pad with 0
    texts: tf.Tensor  # int64 [windows]: the number of the text that each comes from


class WindowEncoder(Encoder):
    """Takes one feature of text. An example is a window, so there are more of them than rows.

    `kind` names the task of its models, by default the first one that reads windows.
    """

    def __init__(self, features: list[dict[str, Any]], kind: str | None = None) -> None:
        self._kind = kind or next(name for name, task in TASKS.items() if task.reads_windows)
        (feature,) = features
        settings = dict(feature.get("tokenizer", {}))
        self.length: int = settings.pop("length", DEFAULT_TOKENS)
        self.tokenizer = BytePairTokenizer(**settings) if settings else ByteTokenizer()
        self.features, self.frozen, self.weights = features, None, ()
        self.shape, self.dtype, self.table_width = (self.length,), tf.int32, 0
        self.input = feature["input"]
        self.input_spec = {self.input: tf.TensorSpec([None], tf.string, self.input)}
        texts = [tf.TensorSpec([None], tf.string)]
        self.tokenize = tf.function(self.tokenizer.__call__, texts, autograph=False)
        self.windows = tf.function(self._windows, texts, autograph=False)
        self.encode = self.encode_stored

    def spec_of(self, name: str, classes: int) -> ModelSpec:
        """Describes a model with an output for each token, whatever `classes` is."""
        tokens = self.tokenizer.tokens
        task = {"kind": self._kind, "length": self.length, "end": self.tokenizer.end}
        return ModelSpec(name, self.shape, tokens, tokens=tokens, task=task)

    def encode_stored(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        return self.windows(tf.constant(inputs[self.input], tf.string)).x

    def examples(
        self, inputs: Mapping[str, np.ndarray], labels: np.ndarray
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.windows(tf.constant(inputs[self.input], tf.string))[:2]

    def _windows(self, texts: tf.Tensor) -> Windows:
        ids, end, length = self.tokenize(texts), self.tokenizer.end, self.length
        ends = tf.fill([tf.size(texts), 1], end)
        read, targets = tf.concat([ends, ids], axis=1), tf.concat([ids, ends], axis=1)
        counts = (targets.row_lengths() + length - 1) // length
        owners = targets.value_rowids()
        shifts = length * tf.cumsum(counts, exclusive=True) - targets.row_starts()
        cells = tf.range(tf.size(owners, tf.int64)) + tf.gather(shifts, owners)

        def laid_out(values: tf.Tensor) -> tf.Tensor:
            flat = tf.scatter_nd(cells[:, None], values, [tf.reduce_sum(counts) * length])
            return tf.reshape(flat, [-1, length])

        y = [laid_out(targets.values), laid_out(self.tokenizer.sizes(targets.values))]
        numbers = tf.repeat(tf.range(tf.size(counts, tf.int64)), counts)
        return Windows(laid_out(read.values - end) + end, tf.stack(y, axis=2), numbers)
