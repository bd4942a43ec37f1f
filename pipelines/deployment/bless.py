"""`bless`: score an export on validation clients, as a server would run it, and judge it."""

import logging
import math
import uuid
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from keras_models.preprocessing.windows import WindowEncoder
from keras_models.tasks.base import MetricState, Task
from keras_models.tasks.metrics import (
    CLASSIFICATION,
    METRICS,
    NEXT_TOKEN,
    main_metric,
    resolve_metric,
    task_kind,
)
from keras_models.tasks.registry import build_task
from pipelines.clients.export_scores import ExportScores, Measure
from pipelines.data.dataset import Dataset, Examples
from pipelines.data.readers.source import canonical
from pipelines.deployment.lineage import Store, record_blessing, store_for
from pipelines.federation.connection import open_dataset
from pipelines.loading.server_data import count_tokens
from pipelines.reports.text.export import kind_of_feature
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.release import blessing, pushing
from tfx_artifacts.release.lineage import open_lineage

_log = logging.getLogger("fedweave")
_MISSING = {"number": np.float32("nan"), "category": "", "text": ""}


def bless(
    model: str | PathLike[str],
    data: str | PathLike[str],
    *,
    against: str | PathLike[str] | None = None,
    metric: str | None = None,
    metadata: Store = None,
    **options: Any,
) -> dict[str, Any]:
    """Writes the verdict into the export, and returns it with its `path` and `score_by_client`.

    `options` are the fields of `Thresholds`. `metric` is by default the run's.
    """
    (thresholds,) = parse_options(options, blessing.Thresholds)
    export = Export(Path(model))
    served = pushing.served_in(Path(against)) if against else None
    if metric:
        check_choice("metric", metric, METRICS)
    dataset = open_dataset(Path(data), {})
    task = build_task(dataset.manifest.get("task"), len(dataset.classes))
    numbers, share = _validation_rows(dataset, export)
    exports = {"candidate": export, **({"served": served} if served else {})}
    if task.kind == NEXT_TOKEN:
        metric = metric or main_metric(NEXT_TOKEN)
        if metric != main_metric(NEXT_TOKEN):
            raise InputError(
                "Only bits_per_byte means the same for every tokeniser. Leave out --metric."
            )
    metric = resolve_metric(metric or export.manifest.get("metric"), task.kind, task.outputs)
    thresholds.check_for(metric)

    sources = {name: _sources(own, dataset, served=own is served) for name, own in exports.items()}
    if dataset.sites:
        from pipelines.deployment.site_scores import scores_at_sites  # it needs TFF

        scores = scores_at_sites(dataset, exports, sources, metric, numbers, share)
    else:
        rivals = {n: _measurer(own, dataset, task, sources[n]) for n, own in exports.items()}
        rivals["guess"] = _guesser(dataset, task)
        scores = ExportScores(dataset, task, metric, rivals).collect(numbers, share)
    found = {dataset.clients[n]["id"]: own for n, own in zip(numbers, scores, strict=True)}
    found = {client: own for client, own in found.items() if not math.isnan(own["guess"])}
    if not found:
        lacks = "both classes" if metric == "auc" else f"the rows for {metric}"
        raise InputError(
            f"No validation client of {data} has {lacks}. Pass --metric {main_metric(task.kind)}."
        )
    if not all(math.isfinite(score) for own in found.values() for score in own.values()):
        raise InputError(f"A model predicts NaN or infinity on the rows of {data}.")

    each = {name: [own[name] for own in found.values()] for name in scores[0]}
    checks = blessing.judge(
        thresholds, each["candidate"], each["guess"], each.get("served"), metric
    )
    verdict = {
        "id": uuid.uuid4().hex,
        "blessed": all(check["passed"] for check in checks),
        "export_sha256": export.digest,
        "dataset_fingerprint": dataset.manifest["fingerprint"],
        "share": share,
        "clients": len(each["candidate"]),
        "metric": metric,
        "thresholds": vars(thresholds),
        "against": _rival(served) if against else None,
        "checks": checks,
    }
    stored = verdict
    if any(one and one.manifest.get("privacy") for one in (export, served)):
        _log.warning(
            "These scores are exact, and ε does not cover them. Only the outcome is saved."
        )
        stored = blessing.without_figures(verdict)
    with open_lineage(store_for(export.path, metadata)) as history:
        record_blessing(history, export, stored, dataset.path)
    blessing.write(export, stored)
    by_client = {client: own["candidate"] for client, own in found.items()}
    return {**verdict, "path": str(export.path), "score_by_client": by_client}


def _rival(served: Export | None) -> dict[str, Any]:
    return {"version": served and served.path.name, "export_sha256": served and served.digest}


def _validation_rows(dataset: Dataset, export: Export) -> tuple[list[int], str]:
    """Returns the clients to judge on, and which share of their rows."""
    if (client := export.manifest.get("client")) is not None:
        if dataset.sites:
            raise InputError("A client's own model is judged at its site. Pass that site's STATE.")
        return _own_rows(dataset, client)
    if held_out := dataset.numbers("validation"):
        return held_out, "main"
    training = dataset.numbers("anchor", "train")
    if sharing := [one for one in training if dataset.clients[one]["shares"]["validation"]]:
        return sharing, "validation"
    raise InputError(f"{dataset.path} has no validation rows. Partition with --validation_clients.")


def _own_rows(dataset: Dataset, client: str) -> tuple[list[int], str]:
    for number, own in enumerate(dataset.clients):
        if own["id"] == client and own["shares"]["validation"]:
            return [number], "validation"
        if own["id"] == client and own["shares"]["test"]:
            _log.warning(
                "This client has no validation share, so it is judged on its test share. "
                "Partition with --validation_clients 0 to give it one."
            )
            return [number], "test"
    raise InputError(
        f"This is the model of the client {client!r}, which has no validation or test share in "
        f"{dataset.path}. Partition rows of its own that it did not train on, with --client_column."
    )


def _guesser(dataset: Dataset, task: Task) -> Measure:
    """Returns a function that measures the trivial predictor. That of text knows byte counts."""
    if task.kind != NEXT_TOKEN:
        counts = dataset.label_counts()
        return lambda examples: task.measure(examples.labels, task.guess(examples.labels, counts))
    encoder = WindowEncoder(dataset.features)
    counts = count_tokens(dataset, encoder)

    def measure(examples: Examples) -> MetricState:
        _, y = encoder.examples(examples.inputs, examples.labels)
        return task.measure(y, task.guess(y, counts))

    return measure


def _measurer(export: Export, dataset: Dataset, task: Task, sources: dict[str, str]) -> Measure:
    """Returns a function that measures the export on the dataset's rows. Columns and outputs are
    matched by name, since the export may come from other data."""
    manifest, kind = export.manifest, task_kind(dataset.manifest)
    places = {name: at for at, name in enumerate(dataset.classes)}
    numbers = np.array([places.get(name, -1) for name in manifest["classes"]])
    loaded = export.load()

    def measure(examples: Examples) -> MetricState:
        inputs = {
            one["input"]: examples.inputs[sources[one["input"]]]
            if one["input"] in sources
            else np.full(len(examples.labels), _MISSING[one["type"]])
            for one in manifest["features"]
        }
        output = loaded.signatures["zero_shot"](**inputs)
        if kind == NEXT_TOKEN:
            size, tokens = (output[name].numpy().astype(float) for name in ("bytes", "tokens"))
            bits, correct = (
                size @ output["bits_per_byte"].numpy(),
                tokens @ output["accuracy"].numpy(),
            )
            return {"bits": bits, "bytes": size.sum(), "tokens": tokens.sum(), "correct": correct}
        key = "prediction" if kind == "regression" else "probabilities"
        values = np.zeros([len(examples.labels), len(places)], np.float32)
        values[:, numbers[numbers >= 0]] = output[key].numpy()[:, numbers >= 0]
        chosen = {"class_id": numbers[output["class_id"].numpy()]} if kind == CLASSIFICATION else {}
        return task.measure(examples.labels, {key: values, **chosen})

    return measure


def _sources(export: Export, dataset: Dataset, *, served: bool) -> dict[str, str]:
    """Checks that the export fits the dataset, and maps its inputs to the dataset's. Only a served
    model may have an input that the dataset lacks."""
    manifest, kind = export.manifest, task_kind(dataset.manifest)
    advice = "Leave out --against." if served else "Pass data like that which it was trained on."
    if task_kind(manifest) != kind:
        raise InputError(
            f"{export.path} is for {task_kind(manifest)}, and {dataset.path} for {kind}. {advice}"
        )
    absent = sorted({*dataset.classes} - {*manifest["classes"]})
    if kind == "regression" and absent:
        raise InputError(f"{export.path} does not predict {absent[0]!r}. {advice}")
    if len(absent) == len(dataset.classes) and kind != NEXT_TOKEN:
        raise InputError(f"{export.path} and {dataset.path} have no class in common. {advice}")
    offered, sources = {canonical(feature["column"]): feature for feature in dataset.features}, {}
    for feature in export.manifest["features"]:
        column, own = feature["column"], offered.get(canonical(feature["column"]))
        if own and kind_of_feature(own) == kind_of_feature(feature):
            sources[feature["input"]] = own["input"]
        elif not own and served and feature["type"] in _MISSING:
            _log.warning(
                "%s takes %r, which the data lacks. It is left empty.", export.path, column
            )
        else:
            kind = kind_of_feature(feature)
            raise InputError(
                f"{export.path} takes {column!r} ({kind}), which {dataset.path} lacks. {advice}"
            )
    if manifest.get("dataset_fingerprint") not in (None, dataset.manifest["fingerprint"]):
        _log.warning("%s comes from another dataset, and may have seen these rows.", export.path)
    return sources
