"""Converts between datasets and TFF's `ClientData`."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import tff_algos  # noqa: F401  # first: it quiets TensorFlow and TFF

# isort: split
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import check_choice
from keras_models.preprocessing.encoders import Encoder
from pipelines.data import storage
from pipelines.data.dataset import Dataset
from pipelines.data.inputs import Inputs, open_spool, plain_cells, write_spool
from pipelines.data.options import partition_options

__all__ = ["as_client_data", "from_client_data"]
_CLIENT = "client_id"
_ROWS_PER_SPOOL = 4096


def as_client_data(
    data: str | PathLike[str], *, roles: Sequence[str] = ("anchor", "train"), share: str = "main"
) -> tff.simulation.datasets.ClientData:
    """Opens a dataset as a `ClientData`, for TFF scripts.

    Args:
        data: The dataset's folder.
        roles: The roles of the clients to include.
        share: Which of their rows to include: `main`, `validation` or `test`.

    Returns:
        Clients whose elements are `OrderedDict(x, y)`. `x` is a row, preprocessed as in training:
        float32 or, for text, the int32 ids of hashed words. `y` is the int32 index of its class, or
        float32 [targets] with NaN for missing. Next-token data has the text as `x`, and no `y`.
    """
    return _StoredClientData(Dataset(storage.locate(data)), roles, share)


def from_client_data(
    client_data: tff.simulation.datasets.ClientData, out: str | PathLike[str], **options: Any
) -> Path:
    """Writes a `ClientData` as a dataset with the same clients.

    Args:
        client_data: Each element is one example: a dict that includes the label, or `(x, y)`.
        out: The folder to create.
        **options: Those of `pipelines.partition`.

    Returns:
        The dataset's path.
    """
    from pipelines.data.job.stage import run_job  # Beam is slow to import

    beam_options = options.pop("beam_options", ())
    settings = partition_options(dict(client_column=_CLIENT, **options))
    examples = (
        {**plain_cells(_named(element), settings.label), _CLIENT: name}
        for name in client_data.client_ids
        for element in client_data.create_tf_dataset_for_client(name).as_numpy_iterator()
    )

    def spooled(scratch: Path) -> Inputs:
        batches = iter(lambda: list(itertools.islice(examples, _ROWS_PER_SPOOL)), [])
        for number, batch in enumerate(batches):
            write_spool(scratch, number, batch)
        return open_spool(scratch, settings)

    return run_job(spooled, out, settings, beam_options)


def _named(element: Any) -> Mapping[str, Any]:
    if isinstance(element, tuple) and len(element) == 2:
        x, y = element
        element = {**(x if isinstance(x, Mapping) else {"x": x}), "y": y}
    return element


class _StoredClientData(tff.simulation.datasets.ClientData):
    def __init__(self, dataset: Dataset, roles: Sequence[str], share: str) -> None:
        self._dataset, self._share = dataset, share
        self._numbers = dataset.ids(roles, share)
        self._spec = collections.OrderedDict(x=tf.TensorSpec([], tf.string))
        task = dataset.task
        if task.has_labels:
            self._encoder = Encoder(dataset.features)
            self._spec["x"] = tf.TensorSpec(self._encoder.shape, self._encoder.dtype)
            self._spec["y"] = tf.TensorSpec(task.target_spec.shape[1:], task.target_spec.dtype)

    @property
    def client_ids(self) -> list[str]:
        return list(self._numbers)

    @property
    def element_type_structure(self) -> Mapping[str, tf.TensorSpec]:
        return self._spec

    def create_tf_dataset_for_client(self, client_id: str) -> tf.data.Dataset:
        """Builds the dataset from tensors, so that any TFF runtime can take it."""
        return self._examples(self._load(client_id))

    @property
    def serializable_dataset_fn(self) -> Callable[[Any], tf.data.Dataset]:
        """Its graphs call Python to read Parquet, so they run only in this process."""
        types = [spec.dtype for spec in self._spec.values()]
        return lambda client_id: self._examples(
            tf.py_function(lambda name: self._load(name.numpy().decode()), [client_id], types)
        )

    def _load(self, client_id: str) -> list[tf.Tensor]:
        if client_id not in self._numbers:
            check_choice("client", client_id, self._numbers)
        inputs, labels, *_ = self._dataset.read(self._numbers[client_id], share=self._share)
        if "y" not in self._spec:
            return [tf.constant(texts, tf.string) for texts in inputs.values()]
        return list(self._encoder.examples(inputs, labels))

    def _examples(self, columns: Sequence[tf.Tensor]) -> tf.data.Dataset:
        shaped = collections.OrderedDict(
            (name, tf.ensure_shape(column, [None, *spec.shape]))
            for (name, spec), column in zip(self._spec.items(), columns, strict=True)
        )
        return tf.data.Dataset.from_tensor_slices(shaped)
