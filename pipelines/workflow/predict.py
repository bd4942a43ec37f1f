"""`predict`: an export's answer for each row of a file."""

import csv
import re
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.options import InputError, deal_options
from pipelines.data.dataset import raw_inputs
from pipelines.data.options import PredictOptions
from pipelines.data.readers.source import CLIENT
from pipelines.data.schemes import grouped
from pipelines.data.unlabelled import read_unlabelled
from tfx_artifacts import folders
from tfx_artifacts.exports import Export

_ROWS_AT_ONCE = 4096
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\w.]*$)")


def predict(
    model: str | PathLike[str], input: str | PathLike[str], out: str | PathLike[str], **options: Any
) -> Path:
    """Writes a CSV row for each input row. `options` are the fields of `PredictOptions`."""
    (settings,) = deal_options(options, PredictOptions)
    export, path = Export(Path(model)), Path(out)
    _require_replaceable(path, Path(input))
    features = export.manifest["features"]
    table, shape = read_unlabelled(
        Path(input), export.manifest, settings.client_column, settings.decimal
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
    answers = {
        "label": np.empty(len(table), object),
        "probability": np.empty(len(table), np.float32),
    }
    if "expert" in signature.structured_outputs:
        answers["expert"] = np.empty(len(table), int)
    classes = np.array([_as_text(name) for name in export.manifest["classes"]], object)
    for _, rows in grouped(groups):
        output = signature(**{name: values[rows] for name, values in inputs.items()})
        answers["label"][rows] = classes[output["class_id"].numpy()]
        answers["probability"][rows] = output["probabilities"].numpy().max(axis=1)
        if "expert" in answers:
            answers["expert"][rows] = output["expert"].numpy()
    if settings.client_column:
        answers["client"] = np.array([*map(_as_text, table[CLIENT].to_pylist())], object)

    with folders.new_file(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([list(answers)])
        csv.writer(file).writerows(zip(*answers.values(), strict=True))
    return path


def _require_replaceable(out: Path, input: Path) -> None:
    """Only earlier predictions are ever overwritten."""
    if out.is_file() and not (input.exists() and out.samefile(input)):
        with out.open("rb") as file:
            header = file.readline(100)
        if re.fullmatch(rb"(label,probability(,expert)?(,client)?\r\n)?", header):
            return
    if out.exists():
        raise InputError(f"{out} exists and holds something else. Choose another file for --out.")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that looks like a formula, unless it starts with a quote."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
