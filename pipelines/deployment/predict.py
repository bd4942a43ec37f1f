"""`predict` writes an export's answer for each row of a file. `generate` continues a text."""

import contextlib
import csv
import functools
import itertools
import logging
import math
import re
import time
from collections.abc import Container, Iterable, Iterator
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
from tfx_artifacts.export import drift, shapley
from tfx_artifacts.export.explanation import Arrays, Explainer, Explanation, for_client
from tfx_artifacts.export.saved_model import Export

_ROWS_AT_ONCE, _ROWS_TO_ROUTE = 4096, 512
_OUTPUTS = ("expert", "shared_weight")  # written where the export has them
_SHARED_HEADINGS = ("probability_.*", *_OUTPUTS, "client", "file")  # beside those of a task
_EXPLAINED, _BASELINE, _CONTRIBUTION = "explained", "baseline", "contribution_"
_MAX_WARNINGS, _MAX_HEADER = 10, 2**24  # characters
_SECONDS_BETWEEN_NOTES = 30
_log = logging.getLogger("fedweave")


def predict(
    model: str | PathLike[str], input: str | PathLike[str], out: str | PathLike[str], **options: Any
) -> Path:
    """Predicts each row of a file, and writes the predictions in the same order.

    Args:
        model: An export's folder.
        input: The file to predict, in any format that `partition` reads.
        out: The CSV file to write. Only earlier predictions are ever replaced.
        **options: The command's other flags, such as `client_column`, `keep` and `explain`.

    Returns:
        The path of the CSV file.
    """
    (settings,) = parse_options(options, PredictOptions)
    export, path = Export(Path(model)), storage.locate(out)
    # A kept column that could be taken for a prediction, such as the true `label`, is renamed.
    kept = {_kept_heading(name, settings.explain): KEPT + name for name in settings.keep}
    _require_replaceable(path, storage.locate(input), kept)
    features, task = export.manifest["features"], stored_task(export.manifest)
    if settings.probabilities and not (task.activation and task.predicts_whole_rows):
        raise InputError(
            f"{export.path} is for {task.kind}, which has no probability for each class or label. "
            "Leave out --probabilities."
        )
    orders = settings.explain_orders or shapley.DEFAULT_ORDERS
    explainer = settings.explain and Explainer(export.manifest, settings.explain_for, orders)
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
    run, progress = functools.partial(_run, loaded), _Progress(len(table))
    is_routed = "route" in export.manifest["signatures"] and not settings.each_row
    names, answers, unfamiliar = export.manifest["classes"], {}, []
    for _, rows in grouped(groups):
        cells = {name: values[rows] for name, values in inputs.items()}
        output = run("serving_default" if settings.each_row else "zero_shot", cells)
        some = rows[:: math.ceil(len(rows) / _ROWS_TO_ROUTE)]
        sample = {name: values[some] for name, values in inputs.items()}
        if not settings.each_row and not export.is_familiar(loaded, sample):
            unfamiliar.append(table[CLIENT][rows[0]] if settings.client_column else input)
        columns = task.prediction_columns(output)
        if settings.probabilities:
            columns |= columns_by_name("probability", output["probabilities"], names)
        columns |= {name: output[name].reshape(len(rows)) for name in _OUTPUTS if name in output}
        if task.has_classes and len(names) == 2:
            columns[f"probability_{names[1]}"] = output["probabilities"][:, 1]
        if explainer:
            parts = explainer.explain(for_client(run, cells, is_routed), cells, output)
            explanation = Explanation.joined(progress.counted(parts))
            columns |= _explanation_columns(*explainer.explained(output), explanation, features)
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


def _run(loaded: Any, signature: str, inputs: Arrays) -> Arrays:
    return {name: value.numpy() for name, value in loaded.signatures[signature](**inputs).items()}


class _Progress:
    """Says now and then how many of the rows are explained, since that can take long."""

    def __init__(self, rows: int) -> None:
        self._rows, self._done, self._noted = rows, 0, time.monotonic()

    def counted(self, parts: Iterable[Explanation]) -> Iterator[Explanation]:
        for part in parts:
            self._done += len(part.baseline)
            if time.monotonic() > self._noted + _SECONDS_BETWEEN_NOTES:
                self._noted = time.monotonic()
                _log.info("Explained %s of %s rows.", f"{self._done:,}", f"{self._rows:,}")
            yield part


def _explanation_columns(
    heading: str, numbers: np.ndarray, explanation: Explanation, features: list[dict[str, Any]]
) -> Arrays:
    """Returns the explained numbers under their `heading`, and the columns that explain them."""
    headings = (_CONTRIBUTION + feature["column"] for feature in features)
    return {
        heading: numbers,
        _EXPLAINED: np.full(len(numbers), heading, object),
        _BASELINE: explanation.baseline,
        **dict(zip(headings, explanation.contributions.T, strict=True)),
    }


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


def _kept_heading(column: str, explain: bool) -> str:
    """Without `explain`, a kept column such as `baseline` clashes with none, and keeps its name."""
    explains = column in (_EXPLAINED, _BASELINE) or column.startswith(_CONTRIBUTION)
    return f"input_{column}" if _is_heading(column) or (explain and explains) else column


def _without_explanation(header: list[str]) -> list[str]:
    """Drops the columns of `--explain`, which stand together and before any that were kept."""
    for place, pair in enumerate(itertools.pairwise(header)):
        if pair == (_EXPLAINED, _BASELINE):
            rest = itertools.dropwhile(re.compile(_CONTRIBUTION).match, header[place + 2 :])
            return [*header[:place], *rest]
    return header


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
            start = file.read(_MAX_HEADER)
        # A heading in quotes may hold a line break, as those of spreadsheets often do.
        line = re.match(r'(?:[^"\r\n]++|"[^"]*+")*+\r\n', start)
        with contextlib.suppress(csv.Error):  # a cell is too long for a heading
            header = _without_explanation(next(csv.reader([line[0]]))) if line else []
            if not start or _are_predictions([name for name in header if name not in kept]):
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
