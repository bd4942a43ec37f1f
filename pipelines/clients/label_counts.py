"""Sums the training clients' label counts, in a federated computation."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from pipelines.data.dataset import Dataset
from tff_algos import runtime
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import Sum


@dataclasses.dataclass(frozen=True)
class _Counts:
    dataset: Dataset

    def load(self, handle: runtime.ClientHandle) -> np.ndarray:
        """`partition` counted each client's labels, so no row has to be read again."""
        counts = np.array(self.dataset.clients[handle.client]["label_counts"], np.int64)
        return np.stack([counts, counts > 0])


def count_labels(dataset: Dataset, clients: Sequence[int]) -> np.ndarray:
    """Returns, for each stratum, how many rows of it these clients hold, and how many hold any."""
    handles = [runtime.ClientHandle(number, "label_counts") for number in clients]
    spec = tf.TensorSpec([2, len(dataset.strata)], tf.int64)
    step = tff.federated_computation(
        lambda _, counts: {"counts": counts}, (), tff.types.tensorflow_to_type(spec)
    )
    with runtime.serving(_Counts(dataset), None):
        return build_query(step, {"counts": Sum()})((), handles)["counts"]
