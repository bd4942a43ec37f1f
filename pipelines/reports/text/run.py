"""What is printed of a run."""

from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from keras_models.base.options import option_value
from keras_models.tasks.metrics import METRICS, counted_clients, main_metric, task_kind, worst_tenth
from pipelines.reports.text import adaptation as adaptation_text
from pipelines.reports.text import privacy as privacy_text
from pipelines.reports.text.clients import IN_A_TERMINAL, client_notes, client_table, worst_client
from pipelines.reports.text.figures import PROTOCOLS, Answer, full_title, metric_of
from pipelines.reports.text.terminal import Table, percent, say, table

_TRIVIAL = {
    "next_token": "token frequencies",
    "classification": "commonest class",
    "regression": "always the mean",
    "multilabel": "commonest answers",
}
_COLLAPSED = 0.95  # the share of rows that one expert gets
_FAULTS = {
    "dropped_clients": "never came",
    "stragglers": "were cut short",
    "rejected_updates": "were left out for NaN or infinity",
}


def show_summary(summary: dict[str, Any]) -> None:
    table(*protocol_table(summary))
    protocol, clients = _by_client(summary)
    if clients:
        say(f"By client, {PROTOCOLS[protocol]}, with 95% intervals:")
        table(*client_table(clients, metric_of(summary), IN_A_TERMINAL))
        say(*client_notes(clients, IN_A_TERMINAL, "summary.json"), "")
    say(*sentences(summary))


def _by_client(summary: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the figures by client under the run's protocol, or `own_test` if it pools rows."""
    protocol = summary["protocol"].replace("global_test", "own_test")
    return protocol, summary["protocols"].get(protocol, {}).get("clients", {})


def answers(summary: dict[str, Any]) -> Iterator[Answer]:
    metric, protocol = metric_of(summary), summary["protocol"]
    shown, name = METRICS[metric], f"{summary['method']}{' with --adapt' * summary['adapt']}"
    kept = summary.get("kept_round", summary["rounds"])
    yield Answer(
        "The model",
        name,
        f"It is that of round {kept}. `fedweave compare` says if another is better.",
    )
    detail = f"That is {PROTOCOLS[protocol]}."
    if (trivial := summary.get("trivial", {}).get(metric)) is not None:
        detail += f" Guessing without the inputs gets {shown.format(trivial)}."
    yield Answer("How good it is", f"{full_title(metric)} {shown.format(summary[metric])}", detail)
    if worst := worst_client(_by_client(summary)[1], metric):
        yield worst


def protocol_table(summary: dict[str, Any]) -> Table:
    """Tabulates each protocol's metrics, with the trivial predictor's main one beside them."""
    kind, shown = task_kind(summary), [name for name in METRICS if name in summary]
    has_trivial = "trivial" in summary or "majority_accuracy" in summary

    def row(title: str, scores: dict[str, Any]) -> list[str]:
        cells = [METRICS[name].format(scores.get(name)) for name in shown]
        return [title, *cells, *[trivial_score(scores, kind)] * has_trivial]

    prototypes = summary["protocols"][summary["protocol"]].get("prototypes", {})
    rows = [row(name, own) for name, own in summary["protocols"].items()]
    rows += [row(f"  {name}", own) for name, own in prototypes.items()]
    header = [METRICS[name].title for name in shown] + [trivial_title(kind)] * has_trivial
    return Table(["protocol", *header], rows)


def trivial_title(kind: str) -> str:
    title = _TRIVIAL.get(kind, "trivial")
    return title if kind == "classification" else f"{METRICS[main_metric(kind)].title}, {title}"


def trivial_score(scores: dict[str, Any], kind: str) -> str:
    """Formats the trivial predictor's main metric. Older summaries have `majority_accuracy`."""
    metric = main_metric(kind)
    found = scores.get("trivial", {}).get(metric, scores.get("majority_accuracy"))
    return METRICS[metric].format(found)


def sentences(summary: dict[str, Any]) -> Iterator[str]:
    main = metric_of(summary)
    score, title = METRICS[main].format, f"{full_title(main)} "
    yield (
        f"{summary['method']}{' with --adapt' * summary['adapt']}: {title}{score(summary[main])} "
        f"on {summary['protocol']} after {summary['rounds']} rounds, "
        f"from {score(summary.get(f'initial_{main}'))}."
    )
    if (kept := summary.get("kept_round", summary["rounds"])) != summary["rounds"]:
        yield f"The figures are of round {kept}, the best on validation data, which is kept."
    yield from adaptation_text.sentences(summary.get("adaptation") or {})
    yield (
        f"Traffic: {decimal(summary['bytes_down'])} down, {decimal(summary['bytes_up'])} up. "
        f"A round took {summary['seconds_per_round']:.3f} s."
    )
    if privacy := summary.get("privacy"):
        yield from _privacy(privacy, summary)
    elif summary.get("peak_megabytes"):
        yield f"Work: {_work(summary)}, with {summary['peak_megabytes']:,} MB at the peak."
    if faults := [f"{summary[key]:,} {what}" for key, what in _FAULTS.items() if summary.get(key)]:
        yield f"Of the clients' updates, {', '.join(faults)}."
    if "worst_tenth" in summary:
        each = counted_clients(summary.get("clients", {}), main).values()
        worst = worst_tenth(each, main) if each else summary["worst_tenth"]
        yield f"The worst tenth of those clients got {title}{score(worst)}."
    yield from _routing(summary)
    if "shared_weight" in summary:
        yield f"Their mean weight on the shared expert is {summary['shared_weight']:.2f}."
    if count := summary.get("untrained_clients"):
        yield f"{count:,} of them were in no cohort yet. Raise --rounds or --clients_per_round."
    if target := summary.get("target"):
        goal = f"{percent(target['accuracy'])} in {target['column']}"
        if target["rounds"] is None:
            yield f"No scored round reached {goal}."
        else:
            traffic = decimal(target["bytes_down"] + target["bytes_up"])
            yield f"Reaching {goal} took {target['rounds']} rounds, {traffic}, and {_work(target)}."
    if "line" in (found := summary.get("diagnostics", {})):
        top, line = found["top_eigenvalue"], found["line"]
        doubt = "" if top["converged"] else " (not converged)"
        yield f"The Hessian's top eigenvalue is {top['value']:.4g}{doubt}."
        yield "The loss from the model of {} to that of {}:".format(*line["clients"])
        yield "  " + " ".join(f"{loss:.3f}" for loss in line["losses"])
        yield f"  It rises at most {line['barrier']:.3f} above the chord."


def _routing(summary: dict[str, Any]) -> Iterator[str]:
    plan, load = summary.get("plan", {}), summary.get("expert_load", ())
    if "reason" in plan:
        yield plan["reason"]
    if plan.get("trial_rounds"):
        traffic = decimal(plan["bytes_down"] + plan["bytes_up"])
        yield f"The traffic includes {traffic} for {plan['trial_rounds']} rounds before the first."
    if len(load) < 2:
        return
    chosen = f"chose the experts {', '.join(map(str, load))} times in the run's second half"
    who = "By noisy counts, clients" if summary.get("privacy") else "Ordinary clients"
    yield f"{who} {chosen if any(load) else 'have not trained: only anchors have'}."
    clients = summary.get("rows_by_expert", {}).values()
    rows = [sum(own) for own in zip(*clients, strict=True)]
    if len(clients) > 2 and max(rows) >= _COLLAPSED * sum(rows):
        yield (
            f"Routing has collapsed: expert {rows.index(max(rows))} got "
            f"{max(rows) / sum(rows):.0%} of the rows of {summary['protocol']}. Unless those "
            "clients are of one kind, compare this run with --method fedavg."
        )


def _privacy(privacy: dict[str, Any], summary: dict[str, Any]) -> Iterator[str]:
    yield from (privacy_text.guarantee(privacy), privacy_text.mechanism(privacy))
    yield privacy_text.NOT_COVERED
    if privacy.get("exact"):
        yield "Nor does it cover the figures above, which are exact. They were not saved."
    else:
        yield f"{privacy_text.estimate(privacy, summary)} Traffic is that of the expected cohort."


def _work(spent: dict[str, Any]) -> str:
    return f"{spent['local_steps']:,} local steps in {spent['seconds']:.1f} s"


def describe_options(options: dict[str, Any]) -> str:
    given = {name: value for name, value in options.items() if value is not None}
    return ", ".join(f"{name}={option_value(value)}" for name, value in given.items())


def show_run(found: dict[str, Any]) -> None:
    options = found["options"]
    say(
        f"A run of {options['method']} on {found['dataset']['path']}: "
        f"{found['rounds_done']} of {options['rounds']} rounds done.",
        f"Options: {describe_options(options)}",
    )
    if found["summary"]:
        show_summary(found["summary"])
