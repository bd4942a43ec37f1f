"""`predict`: an export's answer for each row of a file."""

import csv
import logging
import math
import re
from collections.abc import Container
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from keras_models.tasks.metrics import task_kind
from pipelines.data import storage
from pipelines.data.dataset import raw_inputs
from pipelines.data.options import PredictOptions
from pipelines.data.readers.source import CLIENT, KEPT, KEY
from pipelines.data.splitting.schemes import grouped
from pipelines.data.spreadsheets import write_csv
from pipelines.data.unlabelled import read_unlabelled
from tfx_artifacts.export import drift
from tfx_artifacts.export.saved_model import Export

_ROWS_AT_ONCE, _ROWS_TO_ROUTE = 4096, 512
_OUTPUTS = ("expert", "shared_weight")  # written where the export has them
_HEADING = re.compile(
    r"label|(prediction|probability)(_.*)?|expert|shared_weight|client|file"
    "|bits_per_byte|perplexity|accuracy",
    re.S,
)
Columns = dict[str, np.ndarray]
_MAX_WARNINGS = 10
_log = logging.getLogger("fedweave")


def predict(
    model: str | PathLike[str], input: str | PathLike[str], out: str | PathLike[str], **options: Any
) -> Path:
    """Writes a CSV row for each input row. `options` are the fields of `PredictOptions`."""
    (settings,) = parse_options(options, PredictOptions)
    export, path = Export(Path(model)), storage.locate(out)
    kept = {_kept_heading(column): KEPT + column for column in settings.keep}
    _require_replaceable(path, storage.locate(input), kept)
    features, kind = export.manifest["features"], task_kind(export.manifest)
    if settings.probabilities and kind == "regression":
        raise InputError(f"{export.path} predicts numbers. Leave out --probabilities.")
    if settings.probabilities and kind == "next_token":
        raise InputError(f"{export.path} scores texts. Leave out --probabilities.")
    table, shape = read_unlabelled(
        input, export.manifest, settings.client_column, settings, keep=settings.keep
    )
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
    names, answers, unfamiliar = export.manifest["classes"], {}, []
    route = None if settings.each_row else loaded.signatures.get("route")
    for _, rows in grouped(groups):
        found = signature(**{name: values[rows] for name, values in inputs.items()})
        if route and "scores" in route.structured_outputs:
            some = rows[:: math.ceil(len(rows) / _ROWS_TO_ROUTE)]
            if not np.any(route(**{name: own[some] for name, own in inputs.items()})["scores"]):
                unfamiliar.append(table[CLIENT][rows[0]] if settings.client_column else input)
        output = {name: tensor.numpy() for name, tensor in found.items()}
        columns = _COLUMNS[kind](output, names)
        if settings.probabilities:
            columns |= _by_name("probability", output["probabilities"], names)
        columns |= {name: output[name].reshape(len(rows)) for name in _OUTPUTS if name in output}
        if kind == "classification" and len(names) == 2:
            columns[f"probability_{names[1]}"] = output["probabilities"][:, 1]
        for name, values in columns.items():
            if name not in answers:
                answers[name] = np.empty(len(table), values.dtype)
            answers[name][rows] = values
    if settings.client_column:
        answers["client"] = table[CLIENT].to_numpy()
    if KEY in table.column_names:
        answers["file"] = table[KEY].to_numpy()
    answers |= {heading: table[name].to_numpy() for heading, name in kept.items()}

    with storage.new_file(path) as draft:
        write_csv(draft, list(answers), zip(*answers.values(), strict=True))
    _warn_of_drift(features, inputs)
    if unfamiliar:
        _log.warning(
            "Like no client that the gate has seen, so no expert may suit: %s. To add one, train "
            "with --init RUN --new_experts 1.",
            ", ".join(map(str, unfamiliar[:_MAX_WARNINGS]))
            + ", …" * (len(unfamiliar) > _MAX_WARNINGS),
        )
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


def _class_columns(output: Columns, names: list[str]) -> Columns:
    labels = np.array(names, object)[output["class_id"]]
    chosen = output["probabilities"][np.arange(len(labels)), output["class_id"]]
    return {"label": labels, "probability": chosen}


def _label_set_columns(output: Columns, names: list[str]) -> Columns:
    """Joins a row's labels with `|`. `probability` is that of exactly this set of labels."""
    chosen, each, known = output["predicted"] > 0, output["probabilities"], np.array(names, object)
    labels = np.array(["|".join(known[row]) for row in chosen], object)
    return {"label": labels, "probability": np.where(chosen, each, 1 - each).prod(axis=1)}


def _number_columns(output: Columns, names: list[str]) -> Columns:
    values = output["prediction"]
    return _by_name("prediction", values, names) if names[1:] else {"prediction": values[:, 0]}


def _text_columns(output: Columns, _: list[str]) -> Columns:
    """`label` is the likeliest token after the text, and is empty where that is the text's end."""
    labels = np.array([token.decode() for token in output["next_token"]], object)
    scores = ("probability", "bits_per_byte", "perplexity", "accuracy")
    return {"label": labels, **{name: output[name] for name in scores}}


def _by_name(prefix: str, values: np.ndarray, names: list[str]) -> Columns:
    return {f"{prefix}_{name}": column for name, column in zip(names, values.T, strict=True)}


_COLUMNS = {
    "classification": _class_columns,
    "multilabel": _label_set_columns,
    "regression": _number_columns,
    "next_token": _text_columns,
}


def _kept_heading(column: str) -> str:
    """Renames a kept column that could be taken for a prediction, such as the true `label`."""
    return f"input_{column}" if _HEADING.fullmatch(column) else column


def _require_replaceable(out: Path, input: Path, kept: Container[str]) -> None:
    """Only earlier predictions are ever overwritten, and only if they kept no other columns."""
    if out.is_file() and out.resolve() != input.resolve():
        with out.open(encoding="utf-8", errors="replace", newline="") as file:
            line = file.readline(csv.field_size_limit())
        header = [name for name in next(csv.reader([line])) if name not in kept]
        starts = line.startswith(("label,probability", "prediction", '"prediction_'))
        if not line or (starts and line.endswith("\r\n") and all(map(_HEADING.fullmatch, header))):
            return
    if out.exists():
        raise InputError(f"{out} exists and holds something else. Choose another file for --out.")
