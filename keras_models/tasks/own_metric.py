"""Adds a metric of the user's own to any task. It is a Python function of NumPy arrays."""

from __future__ import annotations

import functools
import re
from typing import Any

from keras_models.base.errors import InputError, one_line
from keras_models.base.lazy import np, tf
from keras_models.tasks.base import Metric, MetricState, Prediction, Task
from keras_models.tasks.losses import import_function

_HIGHER_IS_BETTER = {"score": True, "accuracy": True, "error": False, "loss": False}


def metric_name(function: str) -> str:
    """Returns `cost_error` for `module:cost_error`, or for the `live` name of such a function."""
    return function.rpartition(":")[2].partition("@")[0]


def metric_named(name: str) -> Metric:
    """A stored run has only the name, so that says which way is better, as in scikit-learn."""
    words = re.findall("|".join(_HIGHER_IS_BETTER), name.lower())
    if not words:
        raise InputError(
            f"Is a higher {name} better? If so, give your metric's function a name that ends in "
            "_score, and if not, one that ends in _error or _loss."
        )
    return Metric(name, _HIGHER_IS_BETTER[words[-1]], "own")


def without_own_metric(content: Any) -> Any:
    """Copies JSON that may hold tasks' settings. A metric belongs to its run, not to the model."""
    if isinstance(content, dict):
        return {k: without_own_metric(v) for k, v in content.items() if k != "metric_function"}
    return [*map(without_own_metric, content)] if isinstance(content, list) else content


@functools.cache
def with_own_metric(base: type[Task], function: str) -> type[Task]:
    """Returns a subclass that also scores each client by `function(targets, predictions)`. Scores
    over several clients' rows are the mean of theirs, weighted by rows."""
    name = metric_name(function)
    imported = functools.partial(import_function, function, "metric")
    graphs = []  # TensorFlow forgets a Python function with the graph that called it

    def score(targets: np.ndarray, predictions: np.ndarray) -> np.float64:
        values = imported()(targets, predictions) if len(targets) else np.nan
        return np.float64(np.mean(values))

    class WithOwnMetric(base):  # type: ignore[valid-type,misc]
        metrics = {**base.metrics, name: metric_named(name)}  # noqa: RUF012
        calls_python, identity = True, None

        def model_settings(self, loss: str | None) -> dict[str, Any]:
            return {**(super().model_settings(loss) or {}), "metric_function": function}

        def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
            imported()  # so that its absence shows outside the graph
            value = tf.numpy_function(score, self.answers(targets, prediction), tf.float64)
            graph = tf.compat.v1.get_default_graph()
            while graph is not None:
                graphs.append(graph)
                graph = getattr(graph, "outer_graph", None)
            value, size = tf.ensure_shape(value, []), tf.cast(tf.shape(targets)[0], tf.float64)
            rows = tf.where(tf.math.is_nan(value), tf.zeros_like(size), size)
            sums = {"own_total": tf.math.multiply_no_nan(value, rows), "own_rows": rows}
            return {**super().measure(targets, prediction), **sums}

        def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
            return {**super().scores(state), name: tf.divide(state["own_total"], state["own_rows"])}

        def check_metric(self, targets: tf.Tensor) -> None:
            logits = tf.random.stateless_normal(
                [len(targets), *self.positions, self.outputs], (0, 0)
            )
            answers = [tensor.numpy() for tensor in self.answers(targets, self.predict(logits))]
            try:
                score(*answers)
            except InputError:
                raise
            except Exception as error:  # it is the user's code
                raise InputError(
                    f"The metric {name} fails ({type(error).__name__}: {one_line(error, 200)}). It "
                    f"gets targets of shape {answers[0].shape} and predictions of shape "
                    f"{answers[1].shape}, and must return a number, or one for each row."
                ) from error

    return WithOwnMetric
