"""`predict` writes an export's answer for each row of a file. `generate` continues a text."""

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
from keras_models.generation.options import GenerateOptions
from keras_models.tasks.base import columns_by_name
from keras_models.tasks.registry import TASKS, stored_task, task_kind
from pipelines.data import storage
from pipelines.data.dataset import raw_inputs
from pipelines.data.options import PredictOptions
from pipelines.data.readers.files import choose_encoding, text_lines
from pipelines.data.readers.source import CLIENT, KEPT, KEY
from pipelines.data.splitting.schemes import grouped
from pipelines.data.storage import write_csv
from pipelines.data.unlabelled import read_unlabelled
from tfx_artifacts.export import drift
from tfx_artifacts.export.saved_model import Export

_ROWS_AT_ONCE, _ROWS_TO_ROUTE = 4096, 512
_OUTPUTS = ("expert", "shared_weight")  # written where the export has them
_SHARED_HEADINGS = ("probability_.*", *_OUTPUTS, "client", "file")  # beside those of a task
_MAX_WARNINGS = 10
_log = logging.getLogger("fedweave")


def predict(
    model: str | PathLike[str], input: str | PathLike[str], out: str | PathLike[str], **options: Any
) -> Path:
    """Predicts each row of a file, and writes the predictions in the same order.

    Args:
        model: An export's folder.
        input: The file to predict, in any format that `partition` reads.
        out: The CSV file to write. Only earlier predictions are ever replaced.
        **options: The command's other flags, such as `client_column`, `keep` and `probabilities`.

    Returns:
        The path of the CSV file.
    """
    (settings,) = parse_options(options, PredictOptions)
    export, path = Export(Path(model)), storage.locate(out)
    # A kept column that could be taken for a prediction, such as the true `label`, is renamed.
    kept = {f"input_{name}" if _is_heading(name) else name: KEPT + name for name in settings.keep}
    _require_replaceable(path, storage.locate(input), kept)
    features, task = export.manifest["features"], stored_task(export.manifest)
    if settings.probabilities and not (task.activation and task.predicts_whole_rows):
        raise InputError(
            f"{export.path} is for {task.kind}, which has no probability for each class or label. "
            "Leave out --probabilities."
        )
    table, shape = read_unlabelled(
        input, export.manifest, settings.client_column, settings, keep=settings.keep
    )
    if shape and list(shape) != features[0]["shape"]:
        sizes = ("×".join(map(str, size)) for size in (shape, features[0]["shape"]))
        raise InputError("{} has images of {}. Resize them to {}.".format(input, *sizes))
    inputs = raw_inputs(table, features)
    if settings.client_column:
        groups = table[CLIENT].combine_chunks().dictionary_encode().indices.to_numpy()
    else:
        groups = np.arange(len(table)) // (_ROWS_AT_ONCE if settings.each_row else len(table))

    loaded = export.load()
    signature = loaded.signatures["serving_default" if settings.each_row else "zero_shot"]
    names, answers, unfamiliar = export.manifest["classes"], {}, []
    for _, rows in grouped(groups):
        tensors = signature(**{name: values[rows] for name, values in inputs.items()})
        some = rows[:: math.ceil(len(rows) / _ROWS_TO_ROUTE)]
        sample = {name: values[some] for name, values in inputs.items()}
        if not settings.each_row and not export.is_familiar(loaded, sample):
            unfamiliar.append(table[CLIENT][rows[0]] if settings.client_column else input)
        output = {name: tensor.numpy() for name, tensor in tensors.items()}
        columns = task.prediction_columns(output)
        if settings.probabilities:
            columns |= columns_by_name("probability", output["probabilities"], names)
        columns |= {name: output[name].reshape(len(rows)) for name in _OUTPUTS if name in output}
        if task.has_classes and len(names) == 2:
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
    drifts = [
        (feature["column"], sentence)
        for feature in features
        for sentence in drift.differences(feature, inputs[feature["input"]])
    ]
    for _, sentence in drifts[:_MAX_WARNINGS]:
        _log.warning("The column %s", sentence)
    if others := list(dict.fromkeys(repr(column) for column, _ in drifts[_MAX_WARNINGS:])):
        named = ", ".join(others[:_MAX_WARNINGS]) + ", …" * (len(others) > _MAX_WARNINGS)
        _log.warning("More columns differ from training, %d in all: %s.", len(others), named)


def _is_heading(column: str) -> bool:
    """Tells whether `predict` may write a column of this name, for any task."""
    patterns = [*_SHARED_HEADINGS, *(name for task in TASKS.values() for name in task.headings)]
    return any(re.fullmatch(pattern, column, re.S) for pattern in patterns)


def _are_predictions(header: list[str]) -> bool:
    """Tells whether a header starts with some task's columns, and has no foreign column."""
    return all(map(_is_heading, header)) and any(
        len(header) >= len(task.headings) and all(map(re.fullmatch, task.headings, header))
        for task in TASKS.values()
    )


def _require_replaceable(out: Path, input: Path, kept: Container[str]) -> None:
    """Refuses to overwrite anything but earlier predictions that kept no other columns."""
    if out.is_file() and out.resolve() != input.resolve():
        with out.open(encoding="utf-8", errors="replace", newline="") as file:
            line = file.readline(csv.field_size_limit())
        header = [name for name in next(csv.reader([line])) if name not in kept]
        if not line or (line.endswith("\r\n") and _are_predictions(header)):
            return
    if out.exists():
        raise InputError(f"{out} exists and holds something else. Choose another file for --out.")


def generate(
    model: str | PathLike[str],
    prompt: str = "",
    *,
    context: str | PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Writes text that continues a prompt.

    Args:
        model: The folder of a next-token export.
        prompt: The start of the text.
        context: A file of text by which a routed export chooses its experts, instead of the prompt.
        **options: `tokens`, `temperature` and `seed`.

    Returns:
        The `prompt`, the `text` that follows it, and the number of `tokens` in that. A routed
        export adds the `experts` that wrote, and their `shares`.
    """
    (settings,) = parse_options(options, GenerateOptions)
    export = Export(Path(model))
    if "generate" not in export.manifest["signatures"]:
        kind = task_kind(export.manifest)
        raise InputError(
            f"{export.path} is for {kind}, and writes no text. Use `fedweave predict`, or train on "
            "a dataset that was partitioned with --task next_token."
        )
    inputs = {
        "prompt": np.array([prompt.encode("utf-8", "replace")], object),
        "tokens": np.array([settings.tokens], np.int32),
        "temperature": np.array([settings.temperature], np.float32),
        "seed": np.array([settings.seed], np.int32),
    }
    if "route" in export.manifest["signatures"]:
        inputs["context"] = np.array([_read_context(Path(context)) if context else ""], object)
    elif context:
        raise InputError(
            f"{export.path} has no experts for --context to choose among. Leave it out, or train "
            "with --method ddome."
        )
    outputs = export.load().signatures["generate"](**inputs)
    answer = {name: tensor.numpy().tolist()[0] for name, tensor in outputs.items()}
    return {**answer, "prompt": prompt, "text": answer["text"].decode()}


def _read_context(path: Path) -> str:
    encoding, notes = choose_encoding(path, None)
    for note in notes:
        _log.info("%s", note.partition(" --encoding")[0])
    text = "".join(text_lines(path, encoding)).replace("\r\n", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty. Put a sample of the client's text in it.")
    return text
