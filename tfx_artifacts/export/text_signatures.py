"""The signatures of a next-token export: they score texts, and write them."""

import functools
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from keras_models.generation.options import MAX_WRITTEN_TOKENS
from keras_models.generation.sampling import Writer, sample, with_writer
from keras_models.predictors.base import Parameters, Prediction, Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.preprocessing.encoders import WindowEncoder, Windows
from tfx_artifacts.export.signatures import (
    Routes,
    StoredParameters,
    Tensors,
    assertions,
    check_shapes,
    free_name,
    is_familiar,
    within_budget,
)

Result = TypeVar("Result")


class TextServable(StoredParameters):
    """The signatures of a model that predicts next tokens. docs/text.md lists their tensors."""

    def __init__(
        self, encoder: WindowEncoder, predictor: Predictor, parameters: Parameters, model_id: str
    ) -> None:
        super().__init__(parameters)
        graphs = _Graphs(encoder, predictor, model_id)

        def add(name: str, function: Callable[..., Tensors], *specs: tf.TensorSpec) -> None:
            def serve(**inputs: tf.Tensor) -> Tensors:
                with tf.control_dependencies([check_shapes(inputs)]):
                    columns = (tf.identity(inputs[spec.name]) for spec in specs)
                    return function(self.read(), *columns)

            self.trace(name, serve, *specs)

        def column(name: str, dtype: tf.DType, *shape: int) -> tf.TensorSpec:
            return tf.TensorSpec([None, *shape], dtype, name)

        text = column(encoder.input, tf.string)
        writing = [column("prompt", tf.string), column("tokens", tf.int32)]
        writing += [column("temperature", tf.float32), column("seed", tf.int32)]
        add("serving_default", graphs.each_row, text)
        add("zero_shot", graphs.zero_shot, text)
        if isinstance(predictor, RoutedExperts):
            writing.append(column("context", tf.string))
            route = column("experts", tf.int32, predictor.top_k), column("model_id", tf.string)
            add("route", graphs.route, text)
            add("with_experts", graphs.with_experts, text, *route)
            if "known_clients" in parameters.fixed:
                add("is_familiar", graphs.is_familiar, text)
            if predictor.bank.is_mixed:
                budget = column(free_name("budget", encoder), tf.int64)
                add("route_within_budget", within_budget(predictor, graphs.route), text, budget)
        add("generate", graphs.generate, *writing)


class _Graphs:
    """Has a method for each signature, which takes the parameters and then its inputs."""

    def __init__(self, encoder: WindowEncoder, predictor: Predictor, model_id: str) -> None:
        self._encoder, self._predictor, self._model_id = encoder, predictor, model_id
        self._task = predictor.task
        self._decode = tf.function(encoder.tokenizer.decode, autograph=False)

    def each_row(self, parameters: Parameters, texts: tf.Tensor) -> Tensors:
        predict = functools.partial(self._predictor.each_row, parameters)
        return self._score(predict, self._encoder.windows(texts))

    def zero_shot(self, parameters: Parameters, texts: tf.Tensor) -> Tensors:
        windows = self._encoder.windows(texts)
        return self._score(self._predictor.zero_shot_in_batches(parameters, windows.x), windows)

    def route(self, parameters: Parameters, texts: tf.Tensor) -> Tensors:
        experts, scores = self._routed.route(parameters, self._encoder.windows(texts).x)
        model_id = tf.constant([self._model_id])
        return {"experts": experts[None], "scores": scores[None], "model_id": model_id}

    def is_familiar(self, parameters: Parameters, texts: tf.Tensor) -> Tensors:
        return is_familiar(self._routed, parameters, self._encoder.windows(texts).x)

    def with_experts(
        self, parameters: Parameters, texts: tf.Tensor, experts: tf.Tensor, model_id: tf.Tensor
    ) -> Tensors:
        routed = self._routed
        stated = {"experts": experts, "model_id": model_id}
        with tf.control_dependencies(Routes(routed, self._model_id).checks(stated)):
            chosen = experts[0]
        windows = self._encoder.windows(texts)
        return self._score(lambda x: routed.with_experts(parameters, x, chosen), windows)

    def generate(self, parameters: Parameters, *columns: tf.Tensor) -> Tensors:
        """Writes for each row alone, so that a server may batch strangers together."""
        _, tokens, temperature, *_ = columns
        demands = {
            f"tokens must be from 0 to {MAX_WRITTEN_TOKENS}.": (tokens >= 0)
            & (tokens <= MAX_WRITTEN_TOKENS),
            "temperature must be 0 or more.": (temperature >= 0) & tf.math.is_finite(temperature),
        }

        def write(row: tuple[tf.Tensor, ...]) -> Tensors:
            prompt, tokens, temperature, seed, *context = row
            about = tf.where(tf.equal(context[0], ""), prompt, context[0]) if context else prompt
            prompt_ids = self._encoder.tokenize(prompt[None]).values
            settings = {"tokens": tokens, "temperature": temperature, "seed": seed}
            settings |= {"length": self._encoder.length, "end": self._encoder.tokenizer.end}

            def run(writer: Writer) -> tuple[tf.Tensor, Tensors]:
                return sample(writer, prompt_ids, **settings), writer.outputs

            windows = self._encoder.windows(about[None]).x
            ids, outputs = with_writer(self._predictor, parameters, windows, run)
            return {"text": self._decode(ids), "tokens": tf.size(ids), **outputs}

        with tf.control_dependencies(assertions(demands)):
            return _map(write, tuple(map(tf.identity, columns)))

    @property
    def _routed(self) -> RoutedExperts:
        assert isinstance(self._predictor, RoutedExperts)
        return self._predictor

    def _score(self, predict: Callable[[tf.Tensor], Prediction], windows: Windows) -> Tensors:
        """Scores each text, and gives the likeliest token after it, one window at a time."""

        def score(window: tuple[tf.Tensor, tf.Tensor]) -> tuple[Tensors, Tensors]:
            x, y = (tensor[None] for tensor in window)
            prediction = predict(x)
            sums = self._task.measure(y, prediction)
            last = tf.nn.softmax(prediction.pop("logits")[:, tf.math.count_nonzero(y[..., 1]) - 1])
            prediction |= {"token": tf.argmax(last, 1), "probability": tf.reduce_max(last, 1)}
            return sums, {name: tensor[0] for name, tensor in prediction.items()}

        sums, outputs = _map(score, (windows.x, windows.y))
        sums = {name: tf.math.segment_sum(values, windows.texts) for name, values in sums.items()}
        lasts = tf.math.segment_max(tf.range(tf.size(windows.texts)), windows.texts)
        outputs = {name: tf.gather(values, lasts) for name, values in outputs.items()}
        scores = {
            name: tf.cast(values, tf.float32) for name, values in self._task.scores(sums).items()
        }
        counts = {name: tf.cast(sums[name], tf.int32) for name in ("bytes", "tokens")}
        token = self._decode(outputs.pop("token")[:, None])
        return dict(outputs, **scores, **counts, next_token=token)


def _map(function: Callable[..., Result], rows: tuple[tf.Tensor, ...]) -> Result:
    """Does what `tf.map_fn` does, and finds the types of the results itself."""
    specs = tuple(tf.TensorSpec(tensor.shape[1:], tensor.dtype) for tensor in rows)
    traced = tf.function(function, autograph=False).get_concrete_function(specs)
    results = tf.nest.map_structure(
        lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), traced.structured_outputs
    )
    return tf.map_fn(traced, rows, fn_output_signature=results, parallel_iterations=1)
