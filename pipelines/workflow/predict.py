"""`predict`: an export's answer for each row of a file."""

import csv
import re
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from keras_models.options import InputError, deal_options
from pipelines.data import columns
from pipelines.data.dataset import raw_inputs
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import CLIENT, Request
from pipelines.data.schemes import grouped
from pipelines.workflow.options import PredictOptions
from tfx_artifacts import folders
from tfx_artifacts.exports import Export

_ROWS_AT_ONCE = 4096
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")


def predict(
    model: str | PathLike[str], input: str | PathLike[str], out: str | PathLike[str], **options: Any
) -> Path:
    """Writes a CSV row for each input row. `options` are the fields of `PredictOptions`."""
    (settings,) = deal_options(options, PredictOptions)
    export, path = Export(Path(model)), Path(out)
    _require_replaceable(path, Path(input))
    features = export.manifest["features"]
    table = _read(Path(input), features, settings)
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


def _read(path: Path, features: list[dict[str, Any]], options: PredictOptions) -> pa.Table:
    shape = features[0].get("shape")
    wanted = None if shape else {feature["column"]: feature["input"] for feature in features}
    (source,) = open_sources(
        path, Request(labelled=False, client=options.client_column, inputs=wanted)
    )
    if source.image_shape != (tuple(shape) if shape else None):
        takes = (
            f"images of {'×'.join(map(str, shape))}, in an .npz" if shape else "the rows of a table"
        )
        raise InputError(f"A row of {path} is {source.row_shape}. Pass {takes}.")
    blocks = list(source.blocks())
    if not blocks:
        raise InputError(f"{path} has no rows. Pass a file with examples in it.")
    table = pa.concat_tables(blocks)
    numeric = [feature["input"] for feature in features if feature["type"] == "number"]
    if pa.types.is_floating(table[features[0]["input"]].type) and len(numeric) < len(features):
        raise InputError(f"{path} holds only numbers, and the model has categories. Pass a CSV.")
    profiles = columns.profile_block(table, source)
    styles = columns.number_styles(
        source, {name: profiles[name] for name in numeric}, options.decimal
    )
    return columns.typed(table, styles)


def _require_replaceable(out: Path, input: Path) -> None:
    """Only earlier predictions are ever overwritten."""
    if out.is_file() and not (input.exists() and out.samefile(input)):
        with out.open("rb") as file:
            start = file.read(17)
        if start in (b"", b"label,probability"):
            return
    if out.exists():
        raise InputError(f"{out} exists and holds something else. Choose another file for --out.")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that looks like a formula, unless it starts with a quote."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
