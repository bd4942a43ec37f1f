"""An export's model card, in Markdown. It leaves with the model, so it names no client or path."""

import re
from collections.abc import Iterable
from typing import Any

from keras_models.base.options import option_value
from keras_models.tasks.metrics import METRICS, main_metric, task_kind
from pipelines.data.dataset import Dataset
from pipelines.options.training import RuntimeOptions
from pipelines.reports.markup import markdown, markdown_table
from pipelines.reports.text import adaptation as adaptation_text
from pipelines.reports.text import privacy as privacy_text
from pipelines.reports.text.export import describe_calibration, kind_of_feature
from pipelines.reports.text.run import trivial_score, trivial_title

_PROTOCOLS = {
    "unseen_clients": "clients that never trained, each predicted from its unlabelled rows",
    "own_test": "each training client's own test share",
    "global_test": "the test split, or the test shares pooled, each row alone",
}


def model_card(
    export: dict[str, Any],
    run: dict[str, Any],
    dataset: Dataset | None,
    summary: dict[str, Any] | None,
) -> str:
    """Writes the card from both manifests, and from the dataset and summary if they are there."""
    sections = {
        "Data": _data(export, run, dataset),
        "Method": _method(export, run),
        "Figures": _figures(export, summary),
        "Privacy": [f"- {fact}" for fact in _privacy(export, run, dataset)],
        "Limits": [f"- {limit}" for limit in _limits(export)],
    }
    lines = [f"# Model {export['model_id']}"]
    for title, body in sections.items():
        lines += ["", f"## {title}", "", *body]
    return "\n".join(lines) + "\n"


def _data(export: dict[str, Any], run: dict[str, Any], dataset: Dataset | None) -> list[str]:
    names = ", ".join(map(markdown, export["classes"]))
    target = {
        "classification": f"{markdown(export['label'])}: {names}",
        "multilabel": f"any number of these labels: {names}",
        "next_token": f"the next token of {names}",
    }
    lines = [f"- It predicts {target.get(task_kind(export), names)}."]
    if export["dataset_fingerprint"]:
        lines.append(f"- The dataset's fingerprint is {export['dataset_fingerprint']}.")
    if dataset and not export["privacy"]:
        training = [dataset.clients[one] for one in dataset.numbers("anchor", "train")]
        rows = sum(client["examples"] for client in training)
        lines.append(f"- {len(training):,} training clients held {rows:,} examples.")
    lines.append(f"- {run['server_examples']:,} examples were centralised on the server.")
    inputs = [
        [*map(markdown, (one["input"], one["column"])), kind_of_feature(one)]
        for one in export["features"]
    ]
    return [*lines, "", *markdown_table(["input", "column", "type"], inputs)]


def _method(export: dict[str, Any], run: dict[str, Any]) -> list[str]:
    lines = [f"Federated training with {export['method']}, for {export['rounds']} rounds."]
    if export["prototype"]:
        lines.append(f"This is the model of the prototype {markdown(export['prototype'])}.")
    if export["client"] is not None:
        lines.append("This is one client's own model.")
    if export["slim"]:
        lines.append(f"It is cut down for one device, from {export['slim']['rows']:,} of its rows.")
    options = [
        [name, markdown(option_value(value))]
        for name, value in run["options"].items()
        if value not in (None, []) and not _is_withheld(name, value)
    ]
    return [*lines, "", *markdown_table(["option", "value"], options)]


def _figures(export: dict[str, Any], summary: dict[str, Any] | None) -> list[str]:
    if not summary:
        return ["These weights had not been evaluated when they were exported."]
    kind = task_kind(export)
    metric = METRICS[name := main_metric(kind)]
    if export["client"] is not None and not export["privacy"]:
        own = summary["protocols"]["own_test"][f"{name}_by_client"].get(export["client"])
        title = metric.title[0].upper() + metric.title[1:]
        return [f"{title} on this client's own test share: {metric.format(own)}."]
    protocols = {
        name: own["prototypes"].get(export["prototype"]) if export["prototype"] else own
        for name, own in summary["protocols"].items()
    }
    shown = [name for name in METRICS if name in summary]
    rows = [
        [
            *(name, _PROTOCOLS.get(name, "")),
            *(METRICS[key].format(own.get(key)) for key in shown),
            *(trivial_score(own, kind), metric.format(own.get("worst_tenth"))),
        ]
        for name, own in protocols.items()
        if own
    ]
    lines = markdown_table(["protocol", "rows", *shown, trivial_title(kind), "worst_tenth"], rows)
    if export["privacy"]:
        lines += ["", privacy_text.estimate(export["privacy"], summary)]
    return lines + _by_output(protocols[summary["protocol"]] or {}, summary["protocol"])


def _by_output(scores: dict[str, Any], protocol: str) -> list[str]:
    """Tabulates the scores by class, label or target."""
    found = {
        tuple(key.split("_by_")): own
        for key, own in scores.items()
        if key.endswith(("_by_class", "_by_label", "_by_target"))
    }
    if not found:
        return []
    (_, output), names = next(iter(found.items()))
    formats = [METRICS.get(metric, METRICS["accuracy"]).format for metric, _ in found]
    columns = [*zip(formats, found.values(), strict=True)]
    rows = [[markdown(name), *(show(own[name]) for show, own in columns)] for name in names]
    header = [output, *(f"{metric} under {protocol}" for metric, _ in found)]
    return ["", *markdown_table(header, rows)]


def _privacy(export: dict[str, Any], run: dict[str, Any], dataset: Dataset | None) -> Iterable[str]:
    if privacy := export["privacy"]:
        yield f"{privacy_text.guarantee(privacy)} {privacy_text.mechanism(privacy)}"
        yield privacy_text.NOT_COVERED
        if run.get("server_rows_from_clients") or (dataset and dataset.server_rows_from_clients):
            yield "The server's rows were taken from the clients. ε does not cover those rows."
        if export["client"] is not None or export["slim"]:
            yield "Nor does it cover the one client or device that this model was fitted to."
    else:
        yield "Federated training alone is no privacy guarantee: weights can reveal training data."
    if task_kind(export) == "next_token":
        yield "What it writes may repeat passages that it was trained on."
    if any(feature["type"] in ("number", "category") for feature in export["features"]):
        rows = "server's" if privacy else "training"
        yield f"It holds the {rows} rows' column statistics and category names."


def _limits(export: dict[str, Any]) -> Iterable[str]:
    yield "The figures hold for data like the training clients'. Any row gets an answer."
    yield "Figures of different protocols can't be compared."
    calibration = export.get("calibration") or {}
    if adaptation := export.get("adaptation"):
        yield from map(markdown, adaptation_text.sentences(adaptation))
    elif task_kind(export) != "regression" and not calibration.get("temperature"):
        yield "Probabilities are not calibrated."
    if calibration:
        yield from map(markdown, describe_calibration(export))
        yield "The figures are from before that."
    if export["slim"]:
        yield "The figures are the whole model's. This one suits only its own device."
    elif export["adapt"] or "route" in export["signatures"]:
        yield "`zero_shot` takes the rows of one client. Use `serving_default` for strangers' rows."


def _is_withheld(option: str, value: Any) -> bool:
    """Tells whether an option changes no weight, names a path, or may name a client."""
    is_path = "/" in re.sub(r"\bhf:[\w.-]+/", "", option_value(value))
    return hasattr(RuntimeOptions, option) or is_path or option in ("anchors", "architectures")
