"""The report of a run. Model cards reuse its sentences on `--adapt`."""

from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from keras_models.tasks.registry import (
    METRICS,
    averaging_of,
    main_metric,
    task_class,
)
from pipelines.reports.documents import Answer, Document, Section, Table, print_document, say
from pipelines.reports.text.choice import choice_blocks
from pipelines.reports.text.coverage import describe_coverage
from pipelines.reports.text.figures import (
    CLIENTS_IN_A_TERMINAL,
    CLIENTS_ON_A_PAGE,
    PROTOCOLS,
    client_notes,
    client_table,
    counted,
    describe_baselines,
    describe_options,
    full_title,
    metric_of,
    metrics_in,
    scored_how,
    worst_client,
    worst_tenth_of,
)
from pipelines.reports.text.kinds import kinds_blocks
from pipelines.reports.text.privacy import (
    privacy_estimate,
    privacy_guarantee,
    privacy_mechanism,
    privacy_not_covered,
)

Summary = dict[str, Any]
_COLLAPSED_SHARE = 0.95  # routing has collapsed if one expert gets this share of the rows
_FAULTS = {
    "dropped_clients": "never arrived",
    "stragglers": "were cut short",
    "rejected_updates": "were left out for NaN or infinity",
}
_CORRECTIONS = {"label_mix": "its label mix", "class_means": "what its rows look like"}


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
    max_clients = CLIENTS_IN_A_TERMINAL if brief else CLIENTS_ON_A_PAGE
    sections = [
        Section("Scores", [_protocol_table(summary), *_score_notes(summary)]),
        Section("Training", [*_training(summary), *_routing(summary), *_requested(summary)]),
    ]
    if summary["kinds"]:
        sections.append(Section("Experts", [*kinds_blocks(summary["kinds"], brief=brief)]))
    if summary["choice"]:
        sections.insert(1, Section("Choice", [*choice_blocks(summary["choice"], brief=brief)]))
    for protocol, clients in by_client.items():
        if clients and (protocol == main or not brief):
            title = f"Scores by client, {PROTOCOLS[protocol]}, with 95% intervals"
            table = client_table(clients, metric, max_clients)
            notes = client_notes(clients, max_clients, "summary.json")
            sections.append(Section(title, [table, *notes]))
    worst = worst_client(by_client.get(main) or {}, metric)
    return Document("Run", [*_answers(summary), *worst], sections)


def _answers(summary: Summary) -> Iterator[Answer]:
    metric, kept_round = metric_of(summary), summary["kept_round"]
    detail = f"These are its weights after round {kept_round}"
    detail += "." if kept_round == summary["rounds"] else ", the best on validation data."
    name = summary["method"] + " with --adapt" * summary["adapt"]
    yield Answer("The model", name, f"{detail} `fedweave compare` tries other methods.")

    score = METRICS[metric].format
    detail = f"That is {scored_how(summary['protocol'])}."
    if summary[metric] is None and "coverage" in summary:
        detail += " No site could give this score: see the notes below."
    if (initial := summary.get(f"initial_{metric}")) is not None:
        detail += f" Before the first round it was {score(initial)}."
    if (trivial := summary.get("trivial", {}).get(metric)) is not None:
        is_beaten = (
            summary[metric] is None or METRICS[metric].sign * (summary[metric] - trivial) > 0
        )
        detail += f" {task_class(summary['task']).guess_name} gets {score(trivial)}"
        detail += "." if is_beaten else ", so the model does not beat it."
    detail += describe_baselines(summary, metric)
    yield Answer("How good it is", f"{full_title(metric)} {score(summary[metric])}", detail)


def _protocol_table(summary: Summary) -> Table:
    """Tabulates each protocol's metrics, beside the main metric of a trivial predictor."""
    task, has_trivial = task_class(summary["task"]), "trivial" in summary
    metrics = metrics_in(task, summary)

    def row(title: str, protocol: str, scores: dict[str, Any]) -> list[str]:
        cells = [METRICS[name].format(scores.get(name)) for name in metrics]
        return [
            title,
            averaging_of(protocol),
            *cells,
            *[trivial_score(scores, task.kind)] * has_trivial,
        ]

    prototypes = summary["protocols"][summary["protocol"]].get("prototypes", {})
    rows = [row(name, name, scores) for name, scores in summary["protocols"].items()]
    rows += [row(f"  {name}", summary["protocol"], scores) for name, scores in prototypes.items()]
    header = [METRICS[name].title for name in metrics] + [task.trivial_title] * has_trivial
    return Table(["protocol", "figures", *header], rows, left=2)


def trivial_score(scores: dict[str, Any], kind: str) -> str:
    """Formats the main metric of the predictor that ignores its inputs."""
    return METRICS[main_metric(kind)].format(scores.get("trivial", {}).get(main_metric(kind)))


def _score_notes(summary: Summary) -> Iterator[str]:
    metric = metric_of(summary)
    who = "sites that show this score" if "coverage" in summary else "clients"
    if (worst := worst_tenth_of(summary, metric)) is not None:
        yield (
            f"Under {summary['protocol']}, the worst tenth of the {who} have a mean "
            f"{full_title(metric)} of {METRICS[metric].format(worst)}."
        )
    yield from describe_precision(summary["protocols"].get("global_test", {}))
    yield from summary["left_out"]
    yield from describe_coverage(summary)
    yield from describe_adaptation(summary["adaptation"] or {})
    if privacy := summary["privacy"]:
        yield from (privacy_guarantee(privacy), privacy_mechanism(privacy))
        yield privacy_not_covered(privacy)
        if privacy.get("exact"):
            yield "Nor does ε cover the scores above, which have no noise. They were not saved."
        else:
            yield privacy_estimate(privacy, summary)


def describe_precision(pooled: dict[str, Any]) -> Iterator[str]:
    """States the area under the precision-recall curve of rows that were scored together."""
    if (area := pooled.get("average_precision")) is None:
        return
    positive, guess = pooled["positive_class"], ""
    if confusion := pooled.get("confusion"):
        rows = dict(zip(pooled["average_precision_by_class"], map(sum, confusion), strict=True))
        guess = f" A constant guess gets {rows[positive] / sum(rows.values()):.1%}."
    yield f"Pooled over rows, the average precision for {positive!r} is {area:.1%}.{guess}"


def _training(summary: Summary) -> Iterator[str]:
    yield (
        f"{summary['method']} ran for {counted(summary['rounds'], 'round')}. "
        f"The median round took {summary['seconds_per_round']:.3f} s."
    )
    yield (
        f"Clients downloaded {decimal(summary['bytes_down'])} and uploaded "
        f"{decimal(summary['bytes_up'])}."
    )
    if (summary["privacy"] or {}).get("unit") == "client":
        yield "That is for cohorts of the expected size, since their real sizes are private."
    elif not summary["privacy"] and (peak := summary.get("peak_megabytes")):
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
        goal = f"{target['accuracy']:.1%} in {target['column']}"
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


def describe_adaptation(adaptation: dict[str, Any]) -> Iterator[str]:
    """Describes the `adaptation` of a run's summary or of an export's manifest."""
    for name, of_prototype in adaptation.get("prototypes", {}).items():
        yield f"{name}: {' '.join(describe_adaptation(of_prototype))}"
    if "chosen" not in adaptation:
        return
    if "reason" in adaptation:
        yield f"--adapt changes nothing here: {adaptation['reason']}."
        return
    yield from _describe_choice(adaptation)
    if left_out := adaptation.get("left_out"):
        sites = counted(left_out, "site")
        yield f"It was fitted without {sites} that had too few rows, or did not answer."
    if (units := adaptation.get("units", 0)) < adaptation.get("of_units", 0):
        yield (
            f"It uses {units:,} of the {adaptation['of_units']:,} hidden units. At some site, too "
            "few people stand behind the others."
        )


def _describe_choice(adaptation: dict[str, Any]) -> Iterator[str]:
    temperature = adaptation["strengths"]["temperature"]
    calibrates = f"calibrates the probabilities (temperature {temperature:.2g})"
    if adaptation["chosen"] == "none":
        yield f"--adapt only {calibrates}, because {_why_no_correction(adaptation)}."
        return
    corrections = " and ".join(_CORRECTIONS[name] for name in adaptation["chosen"].split("+"))
    yield f"--adapt corrects each client's predictions for {corrections}, and {calibrates}."
    if "share_helped" in adaptation:
        share = adaptation["share_helped"]
        yield f"That helps {share:.0%} of the training clients, counted with privacy noise."
        return
    gain = f"{100 * adaptation['gain']:.1f} ± {100 * adaptation['standard_error']:.1f} points"
    yield f"That gained {gain} of {METRICS[adaptation['metric']].title} on {_judges(adaptation)}."


def _why_no_correction(adaptation: dict[str, Any]) -> str:
    if "share_helped" in adaptation:
        return "a correction did not clearly help the training clients, counted with privacy noise"
    if adaptation["standard_error"] is None:
        return "there are too few clients to choose a correction"
    return f"no correction clearly helped on {_judges(adaptation)}"


def _judges(adaptation: dict[str, Any]) -> str:
    """Names the clients on which the corrections were scored."""
    held_out, in_turn = adaptation["validation_clients"], adaptation["training_clients_in_turn"]
    groups = [counted(held_out, "validation client")] if held_out else []
    groups += [f"{in_turn} training clients, each held out in turn"] if in_turn else []
    return " and ".join(groups)
