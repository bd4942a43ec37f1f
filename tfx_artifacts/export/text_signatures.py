"""The signatures of a next-token export: they score texts, and write them."""

import functools
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from keras_models.core.structures import Nested, specs_of
from keras_models.generation.options import MAX_WRITTEN_TOKENS
from keras_models.generation.sampling import Writer, sample, with_writer
from keras_models.predictors.base import Parameters, Prediction, Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.preprocessing.encoders import WindowEncoder, Windows
from keras_models.tasks.base import Task
from tfx_artifacts.export.signatures import (
    Routes,
    StoredParameters,
    Tensors,
    assertions,
    check_shapes,
)

Result = TypeVar("Result")


class TextServable(StoredParameters):
    """The signatures of a model that predicts next tokens. docs/text.md lists their tensors."""

    def __init__(
        self, encoder: WindowEncoder, predictor: Predictor, parameters: Parameters, model_id: str
    ) -> None:
        super().__init__(encoder, parameters)

        def cut(raw: Tensors) -> Windows:
            return encoder.windows(raw[encoder.input])

        def each_row(weights: Parameters, windows: Windows) -> Tensors:
            return score(functools.partial(predictor.each_row, weights), windows)

        def zero_shot(weights: Parameters, windows: Windows) -> Tensors:
            return score(predictor.zero_shot_in_batches(weights, windows.x), windows)

        def generate(**columns: tf.Tensor) -> Tensors:
            with tf.control_dependencies([check_shapes(columns)]):
                return _generate(encoder, predictor, self.read(), columns)

        score = functools.partial(_score, encoder, predictor.task)
        self.add("serving_default", each_row, encode=cut)
        self.add("zero_shot", zero_shot, encode=cut)
        writing = [_column("prompt", tf.string), _column("tokens", tf.int32)]
        writing += [_column("temperature", tf.float32), _column("seed", tf.int32)]
        if isinstance(predictor, RoutedExperts):

            def route(weights: Parameters, x: tf.Tensor) -> Tensors:
                experts, scores = predictor.route(weights, x)
                ids = tf.constant([model_id])
                return {"experts": experts[None], "scores": scores[None], "model_id": ids}

            def with_experts(weights: Parameters, windows: Windows, **stated: tf.Tensor) -> Tensors:
                checks = [check_shapes(stated), *Routes(predictor, model_id).checks(stated)]
                with tf.control_dependencies(checks):
                    chosen = stated["experts"][0]
                return score(lambda x: predictor.with_experts(weights, x, chosen), windows)

            specs = _column("experts", tf.int32, predictor.top_k), _column("model_id", tf.string)
            self.add("route", route)
            self.add("with_experts", with_experts, *specs, encode=cut)
            self.add_gate_signatures(predictor, parameters, route)
            writing.append(_column("context", tf.string))
        self.trace("generate", generate, *writing)


def _column(name: str, dtype: tf.DType, *shape: int) -> tf.TensorSpec:
    return tf.TensorSpec([None, *shape], dtype, name)


def _generate(
    encoder: WindowEncoder, predictor: Predictor, parameters: Parameters, columns: Tensors
) -> Tensors:
    """Writes for each row alone, so that a server may batch strangers together."""
    tokens, temperature = columns["tokens"], columns["temperature"]
    demands = {
        f"tokens must be from 0 to {MAX_WRITTEN_TOKENS}.": (tokens >= 0)
        & (tokens <= MAX_WRITTEN_TOKENS),
        "temperature must be 0 or more.": (temperature >= 0) & tf.math.is_finite(temperature),
    }

    def write(row: Tensors) -> Tensors:
        prompt, context = row["prompt"], row.get("context")
        about = prompt if context is None else tf.where(tf.equal(context, ""), prompt, context)
        prompt_ids = encoder.tokenize(prompt[None]).values
        settings = {name: row[name] for name in ("tokens", "temperature", "seed")}
        settings |= {"length": encoder.length, "end": encoder.tokenizer.end}

        def run(writer: Writer) -> tuple[tf.Tensor, Tensors]:
            return sample(writer, prompt_ids, **settings), writer.outputs

        ids, outputs = with_writer(predictor, parameters, encoder.windows(about[None]).x, run)
        return {"text": encoder.decode(ids), "tokens": tf.size(ids), **outputs}

    with tf.control_dependencies(assertions(demands)):
        return _map(write, tf.nest.map_structure(tf.identity, columns))


def _score(
    encoder: WindowEncoder, task: Task, predict: Callable[[tf.Tensor], Prediction], windows: Windows
) -> Tensors:
    """Scores each text, and gives the likeliest token after it, one window at a time."""

    def score(window: tuple[tf.Tensor, tf.Tensor]) -> tuple[Tensors, Tensors]:
        x, y = (tensor[None] for tensor in window)
        prediction = predict(x)
        sums = task.measure(y, prediction)
        last = tf.nn.softmax(prediction.pop("logits")[:, tf.math.count_nonzero(y[..., 1]) - 1])
        prediction |= {"token": tf.argmax(last, 1), "probability": tf.reduce_max(last, 1)}
        return sums, {name: tensor[0] for name, tensor in prediction.items()}

    sums, outputs = _map(score, (windows.x, windows.y))
    sums = {name: tf.math.segment_sum(values, windows.texts) for name, values in sums.items()}
    lasts = tf.math.segment_max(tf.range(tf.size(windows.texts)), windows.texts)
    outputs = {name: tf.gather(values, lasts) for name, values in outputs.items()}
    scores = {name: tf.cast(values, tf.float32) for name, values in task.scores(sums).items()}
    counts = {name: tf.cast(sums[name], tf.int32) for name in ("bytes", "tokens")}
    token = encoder.decode(outputs.pop("token")[:, None])
    return dict(outputs, **scores, **counts, next_token=token)


def _map(function: Callable[..., Result], rows: Nested) -> Result:
    """Does what `tf.map_fn` does, and finds the types of the results itself."""
    specs = tf.nest.map_structure(lambda cells: tf.TensorSpec(cells.shape[1:], cells.dtype), rows)
    traced = tf.function(function, autograph=False).get_concrete_function(specs)
    results = specs_of(traced.structured_outputs)
    return tf.map_fn(traced, rows, fn_output_signature=results, parallel_iterations=1)
