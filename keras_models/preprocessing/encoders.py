"""Turns raw inputs into the numeric rows that a model takes. Training never changes this step."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.core import packing
from keras_models.core.keras_compat import all_layers
from keras_models.core.tensorflow_compat import cpu_tensor
from keras_models.experts.routing import CommonExpert, embedder
from keras_models.preprocessing.columns import CATEGORIES, NUMBERS, Columns
from keras_models.preprocessing.tokenizer import BytePairTokenizer, ByteTokenizer, Tokenizer
from keras_models.tasks import series
from keras_models.tasks.registry import TASKS

_LARGEST_DEVIATION = 10.0  # one wild cell should not swamp a row
DEFAULT_TOKENS = 128
# A pattern and its replacement, for both Python and TensorFlow: 4.0 becomes 4, and 0.50 0.5.
_TRAILING_ZEROS = (r"^([+-]?[0-9]+)(?:\.0*|(\.[0-9]*[1-9])0+)$", r"\1\2")


class Frozen(NamedTuple):
    """A trained model whose standardised features stand for each row."""

    spec: ModelSpec
    parameters: CommonExpert


class Encoder:
    """Encodes a dataset's `features`, which docs/formats.md describes.

    With a `frozen` model, a row becomes that model's features of it.
    """

    def __init__(self, features: list[dict[str, Any]], frozen: Frozen | None = None) -> None:
        self.features, self.frozen, self._tokenizer = features, frozen, None
        if features[0]["type"] == "text":
            self._tokenizer = Tokenizer(**features[0].get("tokenizer", {"length": DEFAULT_TOKENS}))
        self._network = frozen and embedder(frozen.spec.build(), frozen.spec.classes)
        self.weights = tf.nest.map_structure(
            lambda array: tf.Variable(array, trainable=False), frozen.parameters if frozen else ()
        )
        # How many values a table adds to the text or the array.
        self.table_width = 0 if is_table(features) else len(table_values(features))
        self.columns = Columns(features)
        self.input_spec, specs = self.columns.specs, [self.columns.stacked_specs]
        self.encode_stacked = tf.function(self._encode, input_signature=specs, autograph=False)
        self._graph = self.encode_stacked.get_concrete_function()
        encoded = self._graph.structured_outputs
        self.shape: tuple[int, ...] = tuple(encoded.shape[1:])
        self.dtype: tf.DType = encoded.dtype

    @property
    def resources(self) -> list[Any]:
        """The variables and lookup tables that `encode` reads, which a SavedModel must hold."""
        layers = all_layers(self._network.model) if self._network else []
        tables = [layer.lookup_table for layer in layers if hasattr(layer, "lookup_table")]
        return [*tf.nest.flatten(self.weights), *tables]

    def spec_of(self, name: str, classes: int) -> ModelSpec:
        """Returns the spec of the model `name`, for rows of this encoder."""
        tokens = self._tokenizer.tokens if self._tokenizer and not self.frozen else 0
        if self.frozen or not self.table_width:
            return ModelSpec(name, self.shape, classes, tokens=tokens)
        shape = tuple(self.features[0].get("shape", [self.shape[0] - self.table_width]))
        shape += (1,) * (self.features[0]["type"] == "series")  # its one channel
        return ModelSpec(name, shape, classes, tokens=tokens, table_width=self.table_width)

    def encode(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        """Encodes tensors, arrays or lists, which are given by input."""
        return self.encode_stacked(self.columns.stack(inputs))

    def encode_stored(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        """Encodes a dataset's own arrays, without the checks that take most of `encode`'s time."""
        stacked, specs = self.columns.stack(inputs), tf.nest.flatten(self.columns.stacked_specs)
        flat = [cpu_tensor(stacked[spec.name], spec.dtype) for spec in specs]
        return self._graph._call_flat(flat, self._graph.captured_inputs)

    def examples(
        self, inputs: Mapping[str, np.ndarray], labels: np.ndarray
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the `(x, y)` that a model trains on, for a dataset's own arrays."""
        return self.encode_stored(inputs), model_targets(self.features, inputs, labels)

    def source_rows(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns the row of `inputs` that each of their `examples` comes from."""
        return np.arange(len(next(iter(inputs.values()))))

    def main(self, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Encodes the text or the array, or the table where there is neither."""
        return self._main(self.columns.stack(inputs))

    def completed(self, x: tf.Tensor, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Applies any frozen model to the result of `main`, and adds the table."""
        return self._completed(x, self.columns.stack(inputs))

    def _encode(self, stacked: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return self._completed(self._main(stacked), stacked)

    def _completed(self, x: tf.Tensor, stacked: Mapping[str, tf.Tensor]) -> tf.Tensor:
        if self._network:
            x = tf.nest.map_structure(tf.convert_to_tensor, self.weights).embed(self._network, x)
        return packing.pack(x, _table(self.features, stacked)) if self.table_width else x

    def _main(self, stacked: Mapping[str, tf.Tensor]) -> tf.Tensor:
        if self._tokenizer:
            texts = [stacked[f["input"]] for f in self.features if f["type"] == "text"]
            return self._tokenizer(tf.strings.join(texts, " "))
        first = self.features[0]
        if first["type"] == "image":
            return tf.cast(stacked["inputs"], tf.float32) / 255.0 - 0.5
        if first["type"] == "array":
            return _standardised(stacked[first["input"]], first["mean"], first["scale"])
        if first["type"] == "series":
            history = stacked[first["input"]]
            return _standardised(history, *series.level_and_scale(history))[..., None]
        return _table(self.features, stacked)


def model_targets(
    features: list[dict[str, Any]], inputs: Mapping[str, np.ndarray], labels: np.ndarray
) -> tf.Tensor:
    """Turns a dataset's labels into the task's `target_spec`."""
    first = features[0]
    if first["type"] == "series":
        return series.window_targets(labels, inputs[first["input"]], first["season"])
    return tf.constant(labels)


def _standardised(values: tf.Tensor, mean: Any, scale: Any) -> tf.Tensor:
    """A missing value becomes the mean, and so does any value where the `scale` is 0."""
    standard = tf.math.divide_no_nan(values - mean, scale)
    standard = tf.clip_by_value(standard, -_LARGEST_DEVIATION, _LARGEST_DEVIATION)
    return tf.where(tf.math.is_nan(values), 0.0, standard)


def fit_images(images: Any, shape: Sequence[int]) -> Any:
    """Resizes uint8 images to `shape`, and converts between grey and colour."""
    pixels = tf.cast(images, tf.float32)
    if pixels.shape[-1] != shape[-1]:
        grey = (
            tf.image.rgb_to_grayscale(pixels[..., :3]) if pixels.shape[-1] >= 3 else pixels[..., :1]
        )
        pixels = tf.repeat(grey, shape[-1], axis=-1)
    pixels = tf.image.resize(pixels, shape[:2], antialias=True)
    return tf.saturate_cast(tf.round(pixels), tf.uint8).numpy()


def normal_category(cell: str) -> str:
    """Returns the spelling by which the graph looks a category up."""
    return re.sub(*_TRAILING_ZEROS, cell.encode().strip().lower().decode())


def _table(features: list[dict[str, Any]], stacked: Mapping[str, tf.Tensor]) -> tf.Tensor:
    blocks = []
    if numbers := [feature for feature in features if feature["type"] == "number"]:
        blocks.append(_numbers(numbers, stacked[NUMBERS]))
    if categories := [feature for feature in features if feature["type"] == "category"]:
        blocks.append(_one_hots(categories, stacked[CATEGORIES]))
    return tf.concat(blocks, axis=1)


def is_table(features: list[dict[str, Any]]) -> bool:
    """Says whether the rows have neither text nor an array, which would come first."""
    return features[0]["type"] in ("number", "category")


def table_values(features: list[dict[str, Any]]) -> list[tuple[str, tuple[str, ...]]]:
    """Lists the values that `_table` gives, in order, each by its column and what it tells."""
    numbers = [feature for feature in features if feature["type"] == "number"]
    categories = [feature for feature in features if feature["type"] == "category"]
    return [
        *((f["column"], ("number",) if f["scale"] else ("zero",)) for f in numbers),
        *((f["column"], ("missing",)) for f in numbers if f["flag_missing"]),
        *((f["column"], ("equals", value)) for f in categories for value in f["vocabulary"]),
    ]


def _one_hots(features: list[dict[str, Any]], cells: tf.Tensor) -> tf.Tensor:
    """Encodes all columns of categories at once. An unknown category becomes all zeros."""
    ids = {b"": 0}  # of each spelling that some column knows

    def ids_of(spellings: Iterable[bytes]) -> list[int]:
        return [ids.setdefault(spelling, len(ids)) for spelling in spellings]

    vocabularies, ignore_zeros = zip(*map(_spellings, features), strict=True)
    known = ids_of(value.encode() for vocabulary in vocabularies for value in vocabulary)
    codes = [ids_of(c.encode().lower() for c in f.get("missing_values", ())) for f in features]

    distinct, places = tf.unique(tf.reshape(cells, [-1]))
    places = tf.reshape(places, tf.shape(cells))
    plain = tf.strings.lower(tf.strings.strip(distinct))
    # `unique` numbers its values in order, so it looks them up with no table to save and load.
    both = [plain, tf.strings.regex_replace(plain, *_TRAILING_ZEROS)]
    looked_up = tf.unique(tf.concat([[*ids], *both], axis=0)).idx[len(ids) :]
    found = tf.gather(looked_up, places + tf.size(distinct) * np.array(ignore_zeros, np.int32))
    for code in itertools.zip_longest(*codes, fillvalue=-1):
        found = tf.where(tf.equal(tf.gather(looked_up, places), code), ids[b""], found)
    columns = np.repeat(range(len(features)), [*map(len, vocabularies)])
    hot = tf.equal(tf.gather(found, columns, axis=1), np.array(known, np.int32))
    return tf.cast(hot, tf.float32)


def _spellings(feature: dict[str, Any]) -> tuple[list[str], bool]:
    """Returns a column's categories as they are looked up, and whether that drops trailing zeros.

    It does, unless the vocabulary itself tells 4 from 4.0.
    """
    normal = [normal_category(value) for value in feature["vocabulary"]]
    if len(set(normal)) == len(normal) and any(value[-1:].isdigit() for value in normal):
        return normal, True
    return feature["vocabulary"], False


def _numbers(features: list[dict[str, Any]], cells: tf.Tensor) -> tf.Tensor:
    """Standardises numbers. A missing one becomes the mean, with a flag if training had any."""
    mean, scale = ([feature[key] for feature in features] for key in ("mean", "scale"))
    missing = tf.math.is_nan(cells)
    for codes in itertools.zip_longest(*map(_numeric_codes, features), fillvalue=np.nan):
        missing |= tf.equal(cells, codes)
    standard = _standardised(tf.where(missing, np.nan, cells), mean, scale)
    flagged = tf.constant([i for i, f in enumerate(features) if f["flag_missing"]], tf.int32)
    flags = tf.cast(tf.gather(missing, flagged, axis=1), tf.float32)
    return tf.concat([standard, flags], axis=1)


def _numeric_codes(feature: dict[str, Any]) -> list[float]:
    """Returns the numbers that stand for a missing value in a column."""
    codes = feature.get("missing_values", ())
    return [float(code) for code in codes if re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", code)]


class Windows(NamedTuple):
    x: tf.Tensor  # int32 [windows, length]: the tokens that are read, padded with `end`
    y: tf.Tensor  # int32 [windows, length, 2]: each next token and its bytes, which pad with 0
    texts: tf.Tensor  # int64 [windows]: the number of the text that each comes from


class WindowEncoder(Encoder):
    """Cuts one feature of text into windows, and drops nothing. Each window is an example.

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
        self.columns = Columns([{"input": self.input, "type": "text"}])
        self.input_spec = self.columns.specs
        texts = [tf.TensorSpec([None], tf.string)]
        self.tokenize = tf.function(self.tokenizer.__call__, texts, autograph=False)
        self.decode = tf.function(self.tokenizer.decode, autograph=False)
        self.windows = tf.function(self._windows, texts, autograph=False)
        self.encode_stacked = self.encode_stored

    def spec_of(self, name: str, classes: int) -> ModelSpec:
        """Describes a model with an output for each token, whatever `classes` is."""
        tokens = self.tokenizer.tokens
        task = {"kind": self._kind, "length": self.length, "end": self.tokenizer.end}
        return ModelSpec(name, self.shape, tokens, tokens=tokens, task=task)

    def encode_stored(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        return self.windows(tf.convert_to_tensor(inputs[self.input], tf.string)).x

    def examples(
        self, inputs: Mapping[str, np.ndarray], labels: np.ndarray
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.windows(tf.constant(inputs[self.input], tf.string))[:2]

    def source_rows(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.windows(tf.constant(inputs[self.input], tf.string)).texts.numpy()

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
