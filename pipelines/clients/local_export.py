"""Runs an export's SavedModel at each simulated client, as a model server would."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_models.predictors.base import Parameters, Predictor
from keras_models.preprocessing.encoders import WindowEncoder, model_targets
from keras_models.tasks.base import MetricState, Prediction
from pipelines.data.dataset import Dataset
from tfx_artifacts.export.saved_model import Export

if TYPE_CHECKING:  # a machine that only deploys has no TFF
    from tff_algos.runtime import ClientHandle

MISSING_CELLS = {"number": np.float32("nan"), "category": "", "text": ""}  # by type of feature


class LocalExport(Predictor):
    """Is both a client store and the predictor for the rows that it loads.

    The store runs the export's `zero_shot` where a run's store would run the encoder. A client's
    `x` is therefore the export's outputs, which the federated evaluation then measures.
    `sources` has the dataset's input for each of the export's. Any other input is left empty.
    """

    parameter_spec, runs_in_blocks = Parameters((), {}), False

    def __init__(self, export: Export, dataset: Dataset, sources: Mapping[str, str]) -> None:
        self._manifest, self._dataset, self._sources = export.manifest, dataset, sources
        self._loaded = export.load()
        self.task, self.rows_at_once = dataset.task, None
        # The trivial predictor of text counts bytes, whichever tokeniser the export has.
        self.encoder = WindowEncoder(dataset.features) if self.task.reads_windows else None
        outputs = self._loaded.signatures["zero_shot"].structured_outputs
        output_specs = {
            name: tf.TensorSpec(output.shape, output.dtype)
            for name, output in outputs.items()
            if output.dtype != tf.string
        }
        targets = self.task.target_spec
        if self.encoder:
            targets = tf.TensorSpec([None, self.encoder.length, *targets.shape[2:]], targets.dtype)
        self.rows_spec = output_specs, targets

    def load(self, handle: "ClientHandle") -> Any:
        return self.rows(handle.client, handle.split)

    def rows(self, client: int, share: str) -> tuple[Prediction, tf.Tensor]:
        """Returns the export's outputs for that share of a client's rows, and the targets."""
        columns, labels, *_ = self._dataset.read(client, share=share)
        inputs = {
            feature["input"]: columns[self._sources[feature["input"]]]
            if feature["input"] in self._sources
            else np.full(len(labels), MISSING_CELLS[feature["type"]])
            for feature in self._manifest["features"]
        }
        outputs = self._loaded.signatures["zero_shot"](**inputs)
        y = model_targets(self._dataset.features, columns, labels)
        y = self.encoder.examples(columns, labels)[1] if self.encoder else y
        return {name: outputs[name] for name in self.rows_spec[0]}, y

    def each_row(self, parameters: Parameters, x: Prediction) -> Prediction:
        return x

    def measure(self, y: tf.Tensor, prediction: Prediction) -> MetricState:
        return self.task.measure_export(y, prediction, self._manifest["classes"])
