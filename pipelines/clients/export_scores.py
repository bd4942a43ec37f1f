"""Federated evaluation of exports: each client runs them on its own rows, and sends its scores."""

import dataclasses
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from keras_models.tasks.base import MetricState, Task
from pipelines.data.dataset import Dataset, Examples

if TYPE_CHECKING:
    from tff_algos.runtime import ClientHandle

Measure = Callable[[Examples], MetricState]


@dataclasses.dataclass(frozen=True)
class ExportScores:
    """A client store whose value is the client's score under each model, or NaN if it has none."""

    dataset: Dataset
    task: Task
    metric: str
    models: Mapping[str, Measure]

    def load(self, handle: "ClientHandle") -> np.ndarray:
        return self._score(handle.client, handle.split)

    def collect(self, clients: Sequence[int], share: str) -> list[dict[str, float]]:
        """Returns each client's scores on that share of its rows, by the model's name."""
        if importlib.util.find_spec("tensorflow_federated"):
            found = self._federated(clients, share)
        else:  # a machine that only deploys
            found = [self._score(number, share) for number in clients]
        return [dict(zip(self.models, map(float, own), strict=True)) for own in found]

    def _federated(self, clients: Sequence[int], share: str) -> list[np.ndarray]:
        from tff_algos import runtime
        from tff_algos.analytics.queries import ask_each_client

        handles = [runtime.ClientHandle(number, "export_scores", share) for number in clients]
        with runtime.using(runtime.LocalRuntime(1)), runtime.serving(self, None):
            return ask_each_client(tf.TensorSpec([len(self.models)], tf.float64), handles)

    def _score(self, number: int, share: str) -> np.ndarray:
        examples = self.dataset.read(number, share=share)
        states = (measure(examples) for measure in self.models.values())
        return np.array([self.task.scores(state)[self.metric] for state in states], np.float64)
