"""The report of a run, made from its summary."""

from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from keras_models.tasks.metrics import counted_clients, main_metric, worst_tenth
from keras_models.tasks.registry import METRICS, task_class
from pipelines.reports.document.model import Answer, Document, Section, Table
from pipelines.reports.document.terminal import percent, print_document, say
from pipelines.reports.text import adaptation as adaptation_text
from pipelines.reports.text import clients as client_text
from pipelines.reports.text import privacy as privacy_text
from pipelines.reports.text.figures import (
    PROTOCOLS,
    counted,
    describe_options,
    full_title,
    metric_of,
)

Summary = dict[str, Any]
_COLLAPSED_SHARE = 0.95  # routing has collapsed if one expert gets this share of the rows
_FAULTS = {
    "dropped_clients": "never arrived",
    "stragglers": "were cut short",
    "rejected_updates": "were left out for NaN or infinity",
}


def show_summary(summary: Summary) -> None:
    print_document(run_document(summary, brief=True))


def show_run(run: dict[str, Any]) -> None:
    """Prints what `inspect` returns for a run."""
    options = run["options"]
    say(
        f"A run of {options['method']} on {run['dataset']['path']}: "
        f"{run['rounds_done']} of {options['rounds']} rounds done.",
        f"Options: {describe_options(options)}",
    )
    if run["summary"]:
        say("")
        show_summary(run["summary"])


def run_document(summary: Summary, *, brief: bool) -> Document:
    """Builds a run's report. A `brief` one lists only the worst few clients, of one protocol."""
    metric = metric_of(summary)
    by_client = {name: scores.get("clients") for name, scores in summary["protocols"].items()}
    main = summary["protocol"].replace("global_test", "own_test")  # pooled rows have no clients
    max_clients = client_text.CLIENTS_IN_A_TERMINAL if brief else client_text.CLIENTS_ON_A_PAGE
    sections = [
        Section("Scores", [_protocol_table(summary), *_score_notes(summary)]),
        Section("Training", [*_training(summary), *_routing(summary), *_requested(summary)]),
    ]
    for protocol, clients in by_client.items():
        if clients and (protocol == main or not brief):
            title = f"Scores by client, {PROTOCOLS[protocol]}, with 95% intervals"
            table = client_text.client_table(clients, metric, max_clients)
            notes = client_text.client_notes(clients, max_clients, "summary.json")
            sections.append(Section(title, [table, *notes]))
    worst = client_text.worst_client(by_client.get(main) or {}, metric)
    return Document("Run", [*_answers(summary), *worst], sections)


def _answers(summary: Summary) -> Iterator[Answer]:
    metric, kept_round = metric_of(summary), summary["kept_round"]
    detail = f"These are its weights after round {kept_round}"
    detail += "." if kept_round == summary["rounds"] else ", the best on validation data."
    name = summary["method"] + " with --adapt" * summary["adapt"]
    yield Answer("The model", name, f"{detail} `fedweave compare` tries other methods.")

    score = METRICS[metric].format
    detail = f"That is {PROTOCOLS[summary['protocol']]}."
    if (initial := summary.get(f"initial_{metric}")) is not None:
        detail += f" Before the first round it was {score(initial)}."
    if (trivial := summary.get("trivial", {}).get(metric)) is not None:
        detail += f" A guess that ignores the inputs gets {score(trivial)}."
    yield Answer("How good it is", f"{full_title(metric)} {score(summary[metric])}", detail)


def _protocol_table(summary: Summary) -> Table:
    """Tabulates each protocol's metrics, beside the main metric of a trivial predictor."""
    task, has_trivial = task_class(summary["task"]), "trivial" in summary
    metrics = [name for name in task.metrics if name in summary]

    def row(title: str, scores: dict[str, Any]) -> list[str]:
        cells = [METRICS[name].format(scores.get(name)) for name in metrics]
        return [title, *cells, *[trivial_score(scores, task.kind)] * has_trivial]

    prototypes = summary["protocols"][summary["protocol"]].get("prototypes", {})
    rows = [row(name, scores) for name, scores in summary["protocols"].items()]
    rows += [row(f"  {name}", scores) for name, scores in prototypes.items()]
    header = [METRICS[name].title for name in metrics] + [task.trivial_title] * has_trivial
    return Table(["protocol", *header], rows)


def trivial_score(scores: dict[str, Any], kind: str) -> str:
    """Formats the main metric of the predictor that ignores its inputs."""
    return METRICS[main_metric(kind)].format(scores.get("trivial", {}).get(main_metric(kind)))


def _score_notes(summary: Summary) -> Iterator[str]:
    metric = metric_of(summary)
    if "worst_tenth" in summary:
        scores = counted_clients(summary.get("clients", {}), metric).values()
        worst = worst_tenth(scores, metric) if scores else summary["worst_tenth"]
        yield (
            f"Under {summary['protocol']}, the worst tenth of the clients have a mean "
            f"{full_title(metric)} of {METRICS[metric].format(worst)}."
        )
    yield from adaptation_text.sentences(summary["adaptation"] or {})
    if privacy := summary["privacy"]:
        yield from (privacy_text.guarantee(privacy), privacy_text.mechanism(privacy))
        yield privacy_text.NOT_COVERED
        if privacy.get("exact"):
            yield "Nor does ε cover the scores above, which have no noise. They were not saved."
        else:
            yield privacy_text.estimate(privacy, summary)


def _training(summary: Summary) -> Iterator[str]:
    yield (
        f"{summary['method']} ran for {counted(summary['rounds'], 'round')}. "
        f"The median round took {summary['seconds_per_round']:.3f} s."
    )
    yield (
        f"Clients downloaded {decimal(summary['bytes_down'])} and uploaded "
        f"{decimal(summary['bytes_up'])}."
    )
    if summary["privacy"]:
        yield "That is for cohorts of the expected size, since their real sizes are private."
    elif peak := summary.get("peak_megabytes"):
        yield f"They took {_work(summary)}. The peak memory was {peak:,} MB."
    if faults := [f"{summary[key]:,} {what}" for key, what in _FAULTS.items() if summary.get(key)]:
        yield f"Of the clients' updates, {', '.join(faults)}."
    if (weight := summary.get("shared_weight")) is not None:
        yield f"On average, clients give the shared expert a weight of {weight:.2f}."
    if untrained := summary.get("untrained_clients"):
        yield f"{counted(untrained, 'client')} had no turn. Raise --rounds or --clients_per_round."


def _routing(summary: Summary) -> Iterator[str]:
    """Says how the experts were planned, and how evenly the clients use them."""
    plan, load = summary.get("plan", {}), summary.get("expert_load", ())
    if "reason" in plan:
        yield plan["reason"]
    if trial_rounds := plan.get("trial_rounds"):
        traffic = decimal(plan["bytes_down"] + plan["bytes_up"])
        yield f"The traffic includes {traffic} for {trial_rounds} trial rounds before round 1."
    if len(load) < 2:
        return
    if any(load):
        noisy = " (counted with privacy noise)" if summary.get("privacy") else ""
        yield (
            "In the second half of the run, the clients that are not anchors chose each expert "
            f"this often{noisy}: {', '.join(map(str, load))}."
        )
    else:
        yield "So far, only the anchor clients have trained."
    by_client = summary.get("rows_by_expert", {}).values()
    rows = [sum(counts) for counts in zip(*by_client, strict=True)]
    if len(by_client) > 2 and max(rows) >= _COLLAPSED_SHARE * sum(rows):
        yield (
            f"Routing has collapsed: expert {rows.index(max(rows))} got "
            f"{max(rows) / sum(rows):.0%} of the rows of {summary['protocol']}. Unless those "
            "clients are all alike, compare this run with --method fedavg."
        )


def _requested(summary: Summary) -> Iterator[str]:
    """Describes the results of `evaluate --target_accuracy` and `--diagnostics`."""
    if target := summary.get("target"):
        goal = f"{percent(target['accuracy'])} in {target['column']}"
        if target["rounds"] is None:
            yield f"No scored round reached {goal}."
        else:
            traffic = decimal(target["bytes_down"] + target["bytes_up"])
            rounds = counted(target["rounds"], "round")
            yield f"Reaching {goal} took {rounds}, {traffic}, and {_work(target)}."
    if "line" in (diagnostics := summary.get("diagnostics", {})):
        top, line = diagnostics["top_eigenvalue"], diagnostics["line"]
        doubt = "" if top["converged"] else " (not converged)"
        yield f"The Hessian's top eigenvalue is {top['value']:.4g}{doubt}."
        yield "The loss along the line from the model of {} to that of {}:".format(*line["clients"])
        yield "  " + " ".join(f"{loss:.3f}" for loss in line["losses"])
        yield f"It rises at most {line['barrier']:.3f} above the straight line between its ends."


def _work(costs: dict[str, Any]) -> str:
    return f"{costs['local_steps']:,} local steps in {costs['seconds']:.1f} s"
