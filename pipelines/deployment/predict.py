"""`predict`: an export's answer for each row of a file."""

import logging
import re
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from pipelines.data import storage
from pipelines.data.dataset import raw_inputs
from pipelines.data.options import PredictOptions
from pipelines.data.readers.source import CLIENT, KEY
from pipelines.data.splitting.schemes import grouped
from pipelines.data.spreadsheets import write_csv
from pipelines.data.unlabelled import read_unlabelled
from tfx_artifacts.export import drift
from tfx_artifacts.export.saved_model import Export

_ROWS_AT_ONCE = 4096
_OUTPUTS = ("expert", "shared_weight")  # written where the export has them
_MAX_WARNINGS = 10
_log = logging.getLogger("fedweave")


def predict(
    model: str | PathLike[str], input: str | PathLike[str], out: str | PathLike[str], **options: Any
) -> Path:
    """Writes a CSV row for each input row. `options` are the fields of `PredictOptions`."""
    (settings,) = parse_options(options, PredictOptions)
    export, path = Export(Path(model)), storage.locate(out)
    _require_replaceable(path, storage.locate(input))
    features = export.manifest["features"]
    table, shape = read_unlabelled(input, export.manifest, settings.client_column, settings)
    if shape and list(shape) != features[0]["shape"]:
        sizes = ("×".join(map(str, own)) for own in (shape, features[0]["shape"]))
        raise InputError("{} has images of {}. Resize them to {}.".format(input, *sizes))
    inputs = raw_inputs(table, features)
    if settings.client_column:
        groups = table[CLIENT].combine_chunks().dictionary_encode().indices.to_numpy()
    else:
        groups = np.arange(len(table)) // (_ROWS_AT_ONCE if settings.each_row else len(table))

    loaded = export.load()
    signature = loaded.signatures["serving_default" if settings.each_row else "zero_shot"]
    answers = {
        "label": np.empty(len(table), object),
        "probability": np.empty(len(table), np.float32),
    }
    outputs = signature.structured_outputs
    extras = [name for name in _OUTPUTS if name in outputs]
    answers |= {name: np.empty(len(table), outputs[name].dtype.as_numpy_dtype) for name in extras}
    classes = np.array(export.manifest["classes"], object)
    for _, rows in grouped(groups):
        output = signature(**{name: values[rows] for name, values in inputs.items()})
        answers["label"][rows] = classes[output["class_id"].numpy()]
        answers["probability"][rows] = output["probabilities"].numpy().max(axis=1)
        for name in extras:
            answers[name][rows] = output[name].numpy().reshape(len(rows))
    if settings.client_column:
        answers["client"] = table[CLIENT].to_numpy()
    if KEY in table.column_names:
        answers["file"] = table[KEY].to_numpy()

    with storage.new_file(path) as draft:
        write_csv(draft, list(answers), zip(*answers.values(), strict=True))
    _warn_of_drift(features, inputs)
    return path


def _warn_of_drift(features: list[dict[str, Any]], inputs: dict[str, np.ndarray]) -> None:
    found = [
        (feature["column"], sentence)
        for feature in features
        for sentence in drift.differences(feature, inputs[feature["input"]])
    ]
    for _, sentence in found[:_MAX_WARNINGS]:
        _log.warning("The column %s", sentence)
    if others := list(dict.fromkeys(repr(column) for column, _ in found[_MAX_WARNINGS:])):
        named = ", ".join(others[:_MAX_WARNINGS]) + ", …" * (len(others) > _MAX_WARNINGS)
        _log.warning("More columns differ from training, %d in all: %s.", len(others), named)


def _require_replaceable(out: Path, input: Path) -> None:
    """Only earlier predictions are ever overwritten."""
    if out.is_file() and out.resolve() != input.resolve():
        with out.open("rb") as file:
            header = file.readline(100)
        if re.fullmatch(
            rb"(label,probability(,expert)?(,shared_weight)?(,client)?(,file)?\r\n)?", header
        ):
            return
    if out.exists():
        raise InputError(f"{out} exists and holds something else. Choose another file for --out.")
