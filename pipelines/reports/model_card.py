"""An export's model card. It is shipped with the model, so it names no client and no path."""

import re
from collections.abc import Iterator
from typing import Any

from keras_models.base.options import option_value
from keras_models.tasks.registry import METRICS, averaging_of, main_metric, stored_task
from pipelines.data.dataset import Dataset
from pipelines.options.training import RuntimeOptions
from pipelines.privacy.view import has_public_rows
from pipelines.reports.documents import Block, Bullet, Document, Section, Table, to_markdown
from pipelines.reports.text.commands import describe_calibration, kind_of_feature
from pipelines.reports.text.coverage import describe_coverage
from pipelines.reports.text.figures import capital, counted, metric_of, metrics_in, worst_tenth_of
from pipelines.reports.text.privacy import (
    privacy_estimate,
    privacy_guarantee,
    privacy_mechanism,
    privacy_not_covered,
)
from pipelines.reports.text.run import describe_adaptation, trivial_score

Manifest = dict[str, Any]
_NAMING_OPTIONS = ("anchors", "architectures", "sites", "unseen_sites")
_PROTOCOLS = {
    "unseen_clients": "clients that never trained, each predicted from its unlabelled rows",
    "own_test": "each training client's own test rows",
    "global_test": "the input's test split, or else all clients' test rows, each predicted alone",
}


def model_card(
    export: Manifest, run: Manifest, dataset: Dataset | None, summary: dict[str, Any] | None
) -> str:
    """Returns the card as Markdown. The dataset and the run's summary may be missing."""
    features = [[f["input"], f["column"], kind_of_feature(f)] for f in export["features"]]
    inputs = Table(["input", "column", "type"], features)
    facts = [*_data(export, run, dataset), *_left_out(run, summary)]
    sections = [
        Section("Data", [*map(Bullet, facts), inputs]),
        Section("Method", [*_method(export, run)]),
        Section("Figures", [*_figures(export, summary)]),
        Section("Privacy", [*map(Bullet, _privacy(export, run, dataset))]),
        Section("Limits", [*map(Bullet, _limits(export))]),
    ]
    return to_markdown(Document(f"Model {export['model_id']}", [], sections))


def _data(export: Manifest, run: Manifest, dataset: Dataset | None) -> Iterator[str]:
    names = ", ".join(export["classes"])
    yield f"It predicts {stored_task(export).describe_prediction(export['label'], names)}."
    if export["dataset_fingerprint"]:
        yield f"The dataset's fingerprint is {export['dataset_fingerprint']}."
    if dataset and not export["privacy"]:
        sizes = [dataset.clients[n]["examples"] for n in dataset.numbers("anchor", "train")]
        yield f"{len(sizes):,} training clients held {sum(sizes):,} examples."
    yield f"{run['server_examples']:,} examples were centralised on the server."


def _left_out(run: Manifest, summary: dict[str, Any] | None) -> Iterator[str]:
    for sentence in (summary or run)["left_out"]:
        yield re.sub(r"^The site \S+", "A site", sentence)


def _method(export: Manifest, run: Manifest) -> Iterator[Block]:
    yield f"It was trained with {export['method']}, for {counted(export['rounds'], 'round')}."
    if export["prototype"]:
        yield f"This is the model of the prototype {export['prototype']}."
    if export["client"] is not None:
        yield "This is one client's own model."
    if slim := export["slim"]:
        yield f"It was cut down for one device, using {slim['rows']:,} of that device's rows."
    options = [
        [name, option_value(value)]
        for name, value in run["options"].items()
        if value not in (None, []) and not _is_withheld(name, value)
    ]
    yield Table(["option", "value"], options)


def _is_withheld(option: str, value: Any) -> bool:
    """Tells whether an option changes no weight, names a path, or may name a client."""
    is_path = "/" in re.sub(r"\bhf:[\w.-]+/", "", option_value(value))
    return hasattr(RuntimeOptions, option) or is_path or option in _NAMING_OPTIONS


def _figures(export: Manifest, summary: dict[str, Any] | None) -> Iterator[Block]:
    if not summary:
        yield "These weights had not been evaluated when they were exported."
        return
    task = stored_task(export)
    main = METRICS[main_metric(task.kind)]
    if export["client"] is not None and not export["privacy"]:
        by_client = summary["protocols"]["own_test"][f"{main_metric(task.kind)}_by_client"]
        score = main.format(by_client.get(export["client"]))
        yield f"{capital(main.title)} on this client's own test rows: {score}."
        return
    protocols = {
        protocol: scores["prototypes"].get(export["prototype"]) if export["prototype"] else scores
        for protocol, scores in summary["protocols"].items()
    }
    metrics, chosen = metrics_in(type(task), summary), metric_of(summary)
    rows = [
        [
            *(protocol, _PROTOCOLS.get(protocol, ""), averaging_of(protocol)),
            *(METRICS[name].format(scores.get(name)) for name in metrics),
            trivial_score(scores, task.kind),
            METRICS[chosen].format(worst_tenth_of(scores, chosen)),
        ]
        for protocol, scores in protocols.items()
        if scores
    ]
    trivial = (
        f"{task.trivial_title} ({main_metric(task.kind)})"
        if task.has_classes
        else task.trivial_title
    )
    header = ["protocol", "scored on", "figures", *metrics, trivial, f"worst_tenth ({chosen})"]
    yield Table(header, rows)
    yield from describe_coverage(summary, names=False)
    if export["privacy"]:
        yield privacy_estimate(export["privacy"], summary)
    yield from _by_output(protocols[summary["protocol"]] or {}, summary["protocol"])


def _by_output(scores: dict[str, Any], protocol: str) -> Iterator[Table]:
    """Tabulates the scores by class, label or target, if there are any."""
    keys = [key for key in scores if key.endswith(("_by_class", "_by_label", "_by_target"))]
    if not keys:
        return
    header, rows = [keys[0].split("_by_")[1]], [[name] for name in scores[keys[0]]]
    for key in keys:
        metric = key.split("_by_")[0]
        header.append(f"{metric} under {protocol}, {averaging_of(protocol)}")
        for row in rows:
            row.append(METRICS.get(metric, METRICS["accuracy"]).format(scores[key][row[0]]))
    yield Table(header, rows)


def _privacy(export: Manifest, run: Manifest, dataset: Dataset | None) -> Iterator[str]:
    if privacy := export["privacy"]:
        yield f"{privacy_guarantee(privacy)} {privacy_mechanism(privacy)}"
        yield privacy_not_covered(privacy)
        were_taken = run["server_rows_from_clients"] or (dataset and not has_public_rows(dataset))
        if run["server_examples"] and were_taken:  # only an earlier fedweave used such rows
            yield "The server's rows were taken from the clients. ε does not cover those rows."
        if export["client"] is not None or export["slim"]:
            yield "Nor does ε cover the client or device that this model was fitted to."
    else:
        yield "Federated training alone is no privacy guarantee: weights can reveal training data."
    yield from stored_task(export).caveats
    if any(feature["type"] in ("number", "category", "array") for feature in export["features"]):
        rows = "the server's rows" if privacy else "the training rows"
        if privacy and not run["server_examples"]:
            rows = "the training rows, found with privacy noise"
        yield f"The model contains the column statistics and category names of {rows}."


def _limits(export: Manifest) -> Iterator[str]:
    yield "The figures hold for data like the training clients', but any row gets an answer."
    yield "Figures of different protocols can't be compared."
    calibration = export["calibration"] or {}
    if adaptation := export["adaptation"]:
        yield from describe_adaptation(adaptation)
    elif stored_task(export).activation and not calibration.get("temperature"):
        yield "Probabilities are not calibrated."
    if calibration:
        yield from describe_calibration(export)
        yield "The figures were measured before that was applied."
    if export["slim"]:
        yield "The figures are those of the full model. This smaller one suits only its own device."
    elif export["adapt"] or "route" in export["signatures"]:
        yield "Send zero_shot the rows of one client. For rows of several, use serving_default."
