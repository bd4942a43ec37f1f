"""`bless`: score an export on validation clients, as a server would run it, and judge it."""

import logging
import types
import uuid
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from pipelines.data.dataset import Dataset, Examples
from pipelines.deployment.lineage import Store, record_blessing, store_for
from pipelines.evaluation import scores
from pipelines.reports.text.export import kind_of_feature
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.release import blessing, pushing
from tfx_artifacts.release.lineage import open_lineage

_log = logging.getLogger("fedweave")
_MISSING = {"number": np.float32("nan"), "category": "", "text": ""}


class _Answer(NamedTuple):
    classes: np.ndarray  # each row's, by the dataset's numbers; one past them if it has none
    second: np.ndarray  # the probability of the dataset's second class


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
    export, dataset = Export(Path(model)), Dataset(Path(data))
    served = pushing.served_in(Path(against)) if against else None
    metric = check_choice(
        "metric", metric or export.manifest.get("metric", "accuracy"), scores.METRICS
    )
    if metric == "auc" and len(dataset.classes) != 2:
        raise InputError(f"auc needs two classes, not {len(dataset.classes)}. Try macro_f1.")
    numbers, share = _validation_rows(dataset, export)
    commonest = int(dataset.label_counts().argmax())

    def guess(examples: Examples) -> _Answer:
        return _Answer(np.full(len(examples.labels), commonest), np.zeros(len(examples.labels)))

    rivals = {"candidate": _predictor(export, dataset, served=False), "guess": guess}
    if served:
        rivals["served"] = _predictor(served, dataset, served=True)
    found: dict[str, dict[str, float]] = {name: {} for name in rivals}
    for number in numbers:
        examples = dataset.read(number, share=share)
        for name, predict in rivals.items():
            score = _scores(examples.labels, predict(examples), dataset.classes)[metric]
            if score is not None:
                found[name][dataset.clients[number]["id"]] = score
    if not found["candidate"]:
        raise InputError(
            f"No validation client of {data} has both classes. Pass --metric accuracy."
        )

    each = {name: list(own.values()) for name, own in found.items()}
    checks = blessing.judge(thresholds, each["candidate"], each["guess"], each.get("served"))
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
    with open_lineage(store_for(export.path, metadata)) as history:
        record_blessing(history, export, verdict, dataset.path)
    blessing.write(export, verdict)
    return {**verdict, "path": str(export.path), "score_by_client": found["candidate"]}


def _rival(served: Export | None) -> dict[str, Any]:
    return {"version": served and served.path.name, "export_sha256": served and served.digest}


def _validation_rows(dataset: Dataset, export: Export) -> tuple[list[int], str]:
    """The clients to judge on, and which share of their rows."""
    if (client := export.manifest.get("client")) is not None:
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


def _predictor(export: Export, dataset: Dataset, *, served: bool) -> Callable[[Examples], _Answer]:
    """Columns and classes are matched by name, since the export may come from other data."""
    manifest, classes = export.manifest, dataset.classes
    advice = "Leave out --against." if served else "Pass data like that which it was trained on."
    if not set(manifest["classes"]) & set(classes):
        raise InputError(f"{export.path} and {dataset.path} have no class in common. {advice}")
    offered, sources = {feature["column"]: feature for feature in dataset.features}, {}
    for feature in manifest["features"]:
        column, own = feature["column"], offered.get(feature["column"])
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
    numbers = np.array([[*classes, name].index(name) for name in manifest["classes"]])
    loaded = export.load()

    def predict(examples: Examples) -> _Answer:
        inputs = {
            one["input"]: examples.inputs[sources[one["input"]]]
            if one["input"] in sources
            else np.full(len(examples.labels), _MISSING[one["type"]])
            for one in manifest["features"]
        }
        output = loaded.signatures["zero_shot"](**inputs)
        second = output["probabilities"].numpy()[:, numbers == 1].sum(axis=1)
        return _Answer(numbers[output["class_id"].numpy()], second)

    return predict


def _scores(labels: np.ndarray, answer: _Answer, classes: list[str]) -> scores.Scores:
    def count(values: np.ndarray) -> np.ndarray:
        return np.bincount(values, minlength=len(classes))[: len(classes)]

    tally = types.SimpleNamespace(
        actual=count(labels),
        predicted=count(answer.classes),
        correct=count(labels[labels == answer.classes]),
        negatives=answer.second[labels == 0],
        positives=answer.second[labels == 1],
    )
    return scores.of_tally(tally, classes, commonest=0)
