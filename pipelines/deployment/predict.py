"""`predict` writes an export's answer for each row of a file. `generate` continues a text."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from keras_models.generation.options import GenerateOptions
from keras_models.tasks.base import Task, columns_by_name
from keras_models.tasks.registry import stored_task, task_kind
from pipelines.data import forecasting, in_memory, storage
from pipelines.data.dataset import raw_inputs
from pipelines.data.in_memory import Input
from pipelines.data.options import PredictOptions
from pipelines.data.readers.files import choose_encoding, text_lines
from pipelines.data.readers.source import CLIENT, KEPT, KEY
from pipelines.data.splitting.schemes import grouped
from pipelines.data.unlabelled import read_unlabelled
from pipelines.deployment.prediction_files import (
    BASELINE,
    CONTRIBUTION,
    EXPLAINED,
    OUTPUTS,
    PredictionFiles,
    kept_heading,
)
from pipelines.reports.notebook import Predictions
from tfx_artifacts.export import drift, shapley
from tfx_artifacts.export.explanation import Arrays, Explainer, Explanation, for_client
from tfx_artifacts.export.saved_model import Export

_ROWS_AT_ONCE, _ROWS_TO_ROUTE = 4096, 512
_MAX_WARNINGS = 10
_SECONDS_BETWEEN_NOTES = 30
_log = logging.getLogger("fedweave")


@overload
def predict(
    model: str | PathLike[str], input: Input, out: None = None, **options: Any
) -> Predictions: ...
@overload
def predict(
    model: str | PathLike[str], input: Input, out: str | PathLike[str], **options: Any
) -> Path: ...
def predict(
    model: str | PathLike[str], input: Input, out: str | PathLike[str] | None = None, **options: Any
) -> Predictions | Path:
    """Predicts each row, in order. For a forecast, it predicts the steps after each series' end.

    Args:
        model: An export's folder.
        input: The rows: anything that `partition` reads, or a single array.
        out: The CSV file or `.npz` to write, or a folder for masks. Only earlier predictions are
            ever replaced.
        **options: The command's other flags, such as `client_column`, `keep` and `explain`.

    Returns:
        The path `out`. Without one, a dict with an array for each column.
    """
    (settings,) = parse_options(options, PredictOptions)
    export = Export(Path(model))
    task = stored_task(export.manifest)
    # A kept column that could be taken for a prediction, such as the true `label`, is renamed.
    kept = {kept_heading(name, task, settings.explain): KEPT + name for name in settings.keep}
    with in_memory.as_file(input) as file:
        name = str(input) if in_memory.is_path(input) else in_memory.NAME
        if out is None:
            return Predictions(_answers(export, task, file, name, settings, kept))
        path = storage.locate(out)
        files = PredictionFiles(path, storage.locate(file), kept, task)
        files.write(_answers(export, task, file, name, settings, kept))
        return path


def _answers(
    export: Export,
    task: Task,
    input: str | PathLike[str],
    input_name: str,
    settings: PredictOptions,
    kept: dict[str, str],
) -> Arrays:
    """Returns the table of predictions. `kept` maps headings to the columns that they copy."""
    features = export.manifest["features"]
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
    has_clients = CLIENT in table.column_names  # a forecast knows their column without the flag
    if has_clients:
        groups = table[CLIENT].combine_chunks().dictionary_encode().indices.to_numpy()
    else:
        groups = np.arange(len(table)) // (_ROWS_AT_ONCE if settings.each_row else len(table))

    session = export.session()
    run, progress = session.run, _Progress(len(table))
    is_routed = "route" in export.manifest["signatures"] and not settings.each_row
    names, answers, unfamiliar = export.manifest["classes"], {}, []
    for _, rows in grouped(groups):
        cells = {name: values[rows] for name, values in inputs.items()}
        output = run("serving_default" if settings.each_row else "zero_shot", cells)
        some = rows[:: math.ceil(len(rows) / _ROWS_TO_ROUTE)]
        sample = {name: values[some] for name, values in inputs.items()}
        if not settings.each_row and not export.is_familiar(session, sample):
            unfamiliar.append(table[CLIENT][rows[0]] if has_clients else input_name)
        columns = task.prediction_columns(output)
        if settings.probabilities:
            columns |= columns_by_name("probability", output["probabilities"], names)
        columns |= {name: output[name].reshape(len(rows)) for name in OUTPUTS if name in output}
        if task.has_classes and len(names) == 2:
            columns[f"probability_{names[1]}"] = output["probabilities"][:, 1]
        if explainer:
            parts = explainer.explain(for_client(run, cells, is_routed), cells, output)
            explanation = Explanation.joined(progress.counted(parts))
            columns |= _explanation_columns(*explainer.explained(output), explanation, features)
        for name, values in columns.items():
            if name not in answers:
                answers[name] = np.empty([len(table), *values.shape[1:]], values.dtype)
            answers[name][rows] = values
    if has_clients:
        answers["client"] = table[CLIENT].to_numpy()
    if KEY in table.column_names:
        answers["file"] = table[KEY].to_numpy()
    answers |= {heading: table[name].to_numpy() for heading, name in kept.items()}

    for note in task.prediction_notes():
        _log.info("%s", note)
    _warn_of_drift(features, inputs)
    if unfamiliar:
        _log.warning(
            "Like no client that the gate has seen, so no expert may suit: %s. To add one, train "
            "with --init RUN --new_experts 1.",
            ", ".join(map(str, unfamiliar[:_MAX_WARNINGS]))
            + ", …" * (len(unfamiliar) > _MAX_WARNINGS),
        )
    return forecasting.by_step(answers, table, features[0]) if task.reads_series else answers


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
    headings = (CONTRIBUTION + feature["column"] for feature in features)
    return {
        heading: numbers,
        EXPLAINED: np.full(len(numbers), heading, object),
        BASELINE: explanation.baseline,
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
    outputs = export.session().run("generate", inputs)
    answer = {name: array.tolist()[0] for name, array in outputs.items()}
    return {**answer, "prompt": prompt, "text": answer["text"].decode()}


def _read_context(path: Path) -> str:
    encoding, notes = choose_encoding(path, None)
    for note in notes:
        _log.info("%s", note.partition(" --encoding")[0])
    text = "".join(text_lines(path, encoding)).replace("\r\n", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty. Put a sample of the client's text in it.")
    return text
