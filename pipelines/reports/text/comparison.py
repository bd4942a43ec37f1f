"""The report and the CSV files of a comparison, and the printout of a sweep."""

import collections
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from keras_models.base.options import option_value
from keras_models.tasks.registry import FULL_WEIGHT_ROWS, METRICS, averaging_of, task_class
from pipelines.data.storage import write_csv
from pipelines.options.registry import ALONE, POOLED
from pipelines.reports.documents import (
    Answer,
    Block,
    Bullet,
    Code,
    Document,
    Section,
    Table,
    print_document,
    say,
    table,
    to_latex,
    to_markdown,
)
from pipelines.reports.text.figures import (
    CLIENTS_IN_A_TERMINAL,
    CLIENTS_ON_A_PAGE,
    PROTOCOLS,
    capital,
    client_notes,
    client_table,
    counted,
    describe_baselines,
    describe_options,
    full_title,
    gap,
    number,
    score_cell,
    scored_how,
    span,
    worst_client,
    worst_first,
)
from tfx_artifacts.store import folders

Comparison = dict[str, Any]
_USES = {"new_clients": "new clients", "trained_clients": "the clients that trained"}
_BETTER = {"federated": "federating is better", "alone": "alone is better"}
_ALL_REPEATS = "A client's scores and 95% intervals are means over the repeats that scored it."
_FIRST_REPEAT = "Scores and 95% intervals are from the first repeat, since each has other clients."
_METHOD_COLUMNS = "metric name method mean low high worst_tenth rounds bytes_down bytes_up seconds"
_DIFFERENCE_COLUMNS = "metric ahead behind mean low high clear"
_CLIENT_COLUMNS = "name client runs examples rarest_class metric value low high flagged"


def show_comparison(comparison: Comparison) -> None:
    print_document(comparison_document(comparison, CLIENTS_IN_A_TERMINAL))


def comparison_document(comparison: Comparison, max_clients: int) -> Document:
    """Builds a comparison's report, which lists the recommended variant's worst `max_clients`."""
    sections = [Section("How the methods were compared", [*_terms(comparison)])]
    sections += [_ranking(comparison, protocol) for protocol in comparison["protocols"]]
    if max_clients and (row := _recommended_row(comparison)) and row["clients"]:
        title = f"{row['name']} by client, {PROTOCOLS[comparison['verdict']['protocol']]}"
        clients = client_table(row["clients"], comparison["metric"], max_clients)
        notes = client_notes(row["clients"], max_clients, "clients.csv")
        repeats = _ALL_REPEATS if comparison["same_clients"] else _FIRST_REPEAT
        sections.append(Section(title, [clients, repeats, *notes]))
    sections.append(Section("Notes", [*_notes(comparison)]))
    verdict = [*_answers(comparison), *_export(comparison)] if comparison["verdict"] else []
    return Document("Comparison", verdict, sections)


def _recommended_row(comparison: Comparison) -> dict[str, Any] | None:
    """Returns the recommended variant's test scores for the stated use, if it has any."""
    protocol = (comparison["verdict"] or {}).get("protocol")
    rows = comparison["protocols"][protocol]["methods"] if protocol else []
    return next((row for row in rows if row["name"] == comparison["recommended"]), None)


def _is_worthless(comparison: Comparison) -> bool:
    constant = comparison["verdict"]["constant"]
    return bool(constant and not constant["beaten_by"])


def _answers(comparison: Comparison) -> Iterator[Answer]:
    verdict, name, metric = comparison["verdict"], comparison["recommended"], comparison["metric"]
    shown, guess = METRICS[metric], task_class(comparison["task"]).guess_name
    if comparison["variants"][name]["options"]["method"] == ALONE:
        name += " (each client alone)"
    question, constant = f"What to ship for {_USES[verdict['use']]}", verdict["constant"]
    if _is_worthless(comparison):
        detail = f"Nothing beats {guess.lower()} in {full_title(metric)} by more than noise."
        if metric == "accuracy":
            detail += " If a class is rare, try --metric auc or --metric balanced_accuracy."
        yield Answer(question, "nothing", f"{detail} Validation data chose {name}, scored below.")
    else:
        yield Answer(question, name, verdict["reason"])
    if row := _recommended_row(comparison):
        score, protocol = verdict["score"] or row, verdict["protocol"]
        detail = f"That is {scored_how(protocol)}."
        if not math.isclose(score["mean"], row["mean"]):
            detail += f" Here a client with under {FULL_WEIGHT_ROWS} rows counts by its rows."
        if score["interval"]:
            detail += f" The 95% interval is {span(score['interval'], shown)}."
        else:
            detail += " One repeat gives no interval."
        if constant:
            detail += f" {guess} gets {shown.format(constant['constant'])}"
            detail += "." if constant["clear"] else ", so the model does not clearly beat it."
            if constant["beaten_by"] and not constant["clear"]:
                detail += f" These do, on the test rows: {', '.join(constant['beaten_by'])}."
        yield Answer(
            "How good it is", f"{full_title(metric)} {shown.format(score['mean'])}", detail
        )
        yield from worst_client(row["clients"], metric)
    if difference := verdict["federated_or_alone"]:
        ahead, behind = difference["federated"], difference["alone"]
        if shown.sign * difference["mean"] < 0:
            ahead, behind = behind, ahead
        better = _BETTER.get(difference["better"], "no clear difference")
        yield Answer(
            "Federated or alone",
            better if difference["interval"] else "one repeat can't tell",
            f"In {full_title(metric)} {PROTOCOLS['own_test']}, {ahead} leads {behind} by "
            f"{gap(difference, shown)}.",
        )


def _export(comparison: Comparison) -> Iterator[Block]:
    verdict = comparison["verdict"]
    if _is_worthless(comparison):
        yield "The model below is not worth shipping, but you can export it to look at."
    trained = f", as trained {comparison['repeats'][0]}," if comparison["vary"] == "client" else ""
    if verdict["at_sites"]:
        yield "Each site exports its own clients' models from its --state folder, as in:"
    elif verdict["model_by_client"]:
        yield f"Each client has its own model. Export one{trained} with:"
    else:
        yield f"Export the model{trained} with:"
    yield Code(verdict["export"])


def _terms(comparison: Comparison) -> Iterator[Block]:
    """Says what all variants had in common, and what still differs."""
    variants = comparison["variants"]
    if count := comparison["settings_tried"]:
        yield f"Each method tried {counted(count, 'setting')}, and chose on validation data:"
        for name, variant in variants.items():
            chosen = (describe_options(repeat.get("chosen", {})) for repeat in variant["repeats"])
            yield Bullet(f"{name}: {' or '.join(dict.fromkeys(chosen)) or 'nothing to choose'}")
    else:
        yield "No learning rate was tuned. With --budget 3, each method tries three."
    if any(variant["options"].get("patience") for variant in variants.values()):
        yield "Runs stopped early, and kept the round that was best on validation data."
    if rows := comparison["server_examples"]:
        yield f"Every method, even training alone, may use the server's {rows:,} rows."
    if comparison["differs"] == {}:
        yield "All have the same model and the same training options."
    elif comparison["differs"]:
        yield "These options differ between the methods:"
        for option, values in comparison["differs"].items():
            by_value = collections.defaultdict(list)
            for name, value in values.items():
                by_value["none" if value in ("None", "") else value].append(name)
            uses = (f"{value} for {', '.join(names)}" for value, names in by_value.items())
            yield Bullet(f"{option}: {'; '.join(uses)}")


def _ranking(comparison: Comparison, protocol: str) -> Section:
    """Tabulates the variants under one protocol, the best first."""
    standing = comparison["protocols"][protocol]
    metric, worst = METRICS[comparison["metric"]], METRICS[comparison["worst_tenth_metric"]]
    base, differences = differences_from_base(comparison, protocol)

    def cells(row: dict[str, Any]) -> list[str]:
        difference = differences.get(row["name"])
        return [
            row["name"] + " (reference)" * (row["method"] == POOLED),
            metric.format(row["mean"]),
            span(row["interval"], metric),
            number(difference["mean"], metric, "+") if difference else "",
            span(difference["interval"], metric, "+") if difference else "",
            worst.format(row["worst_tenth"]),
            f"{row['rounds']:,.0f}",
            *_costs(row),
        ]

    header = ["method", metric.title, "95% interval", "difference", "95% interval"]
    header.append("worst tenth" if worst is metric else f"worst tenth ({worst.title})")
    header += ["rounds", "traffic", "time"]
    blocks: list[Block] = [Table(header, [*map(cells, standing["methods"])])]
    how = f"Each score is {'' if protocol == 'global_test' else 'a '}{averaging_of(protocol)}."
    if (constant := standing["constant"]) is not None:
        how += f" {task_class(comparison['task']).guess_name} gets {metric.format(constant)}."
    how += describe_baselines(standing["baselines"], comparison["metric"])
    blocks.append(how)
    if differences:
        blocks += [f"Each difference is from {base}, on the same rows.", *_lead(standing)]
    if len(standing["methods"][0]["clients"]) == 1:
        blocks.append("Only one client was scored, so the intervals say nothing about others.")
    title = f"{capital(full_title(comparison['metric']))} {PROTOCOLS[protocol]} ({protocol})"
    return Section(f"{title}, over {counted(len(comparison['repeats']), 'repeat')}", blocks)


def differences_from_base(comparison: Comparison, protocol: str) -> tuple[str, dict[str, Any]]:
    """Returns the name of a base variant, and each other variant's score less the base's.

    The base is the recommended variant, or the best one if this protocol does not score that.
    """
    standing = comparison["protocols"][protocol]
    names = [row["name"] for row in standing["methods"]]
    base = comparison["recommended"] if comparison["recommended"] in names else names[0]
    differences = {}
    for pair in standing["differences"]:
        if pair["behind"] == base:
            differences[pair["ahead"]] = pair
        elif pair["ahead"] == base:
            interval = pair["interval"] and [-end for end in pair["interval"][::-1]]
            differences[pair["behind"]] = {**pair, "mean": -pair["mean"], "interval": interval}
    return base, {name: differences[name] for name in names if name in differences}


def _lead(standing: dict[str, Any]) -> Iterator[str]:
    """Says whether the best variant that pools no rows is clearly ahead of the others."""
    names = [row["name"] for row in standing["methods"] if row["method"] != POOLED]
    if len(names) < 2:
        return
    close = [
        pair["behind"]
        for pair in standing["differences"]
        if pair["ahead"] == names[0] and pair["behind"] in names and not pair["clear"]
    ]
    if standing["methods"][0]["interval"] is None:
        yield f"{names[0]} is ahead, but in only one repeat. Raise --seeds to get intervals."
    elif close:
        yield f"{names[0]} is ahead, but its lead over {', '.join(close)} may be noise."
    else:
        yield f"{names[0]} is clearly ahead of every other method."


def by_client_and_method(comparison: Comparison, max_clients: int) -> Iterator[Section]:
    """Tabulates the metric for each of the worst clients under each variant."""
    metric = comparison["metric"]
    for protocol, standing in comparison["protocols"].items():
        variants = {row["name"]: row["clients"] for row in standing["methods"] if row["clients"]}
        if len(variants) < 2:
            continue
        clients = variants.get(comparison["recommended"]) or next(iter(variants.values()))
        rows = [
            [client, f"{clients[client]['examples']:,.0f}"]
            + [score_cell(scores.get(client, {}), metric) for scores in variants.values()]
            for client in worst_first(clients, metric)[:max_clients]
        ]
        notes = client_notes(clients, max_clients, "clients.csv")
        title = f"{capital(full_title(metric))} by client and method, {PROTOCOLS[protocol]}"
        yield Section(title, [Table(["client", "rows", *variants], rows), *notes])


def _notes(comparison: Comparison) -> Iterator[str]:
    if not METRICS[comparison["metric"]].higher_is_better:
        yield f"A lower {full_title(comparison['metric'])} is better."
    yield f"The intervals cover {comparison['intervals_cover']}."
    yield from comparison.get("coverage", ())
    if comparison["private"]:
        yield "Each ε holds for one run. The privacy losses of all these runs add up."
    if names := (comparison["verdict"] or {}).get("not_validated"):
        yield (
            f"The recommendation could not consider {', '.join(names)}, which had other "
            "validation rows than the rest. Partition with --validation_clients 0."
        )
    for name, reason in comparison["dropped"].items():
        yield f"{name} was dropped after the first repeat: {reason}."
    for name, reason in comparison["skipped"].items():
        yield f"{name} was not tried: {reason}"
    for name, reason in comparison["failures"].items():
        yield f"{name} failed, and is left out: {reason}"


def show_sweep(sweep: dict[str, Any]) -> None:
    score, best = METRICS[sweep["metric"]].format, sweep["best"]["settings"]
    rows = (
        [*map(option_value, trial["settings"].values()), score(trial["validation"]), *_costs(trial)]
        for trial in sweep["trials"]
        if "failure" not in trial
    )
    table([*best, f"validation {sweep['metric']}", "traffic", "time"], rows, left=0)
    for trial in sweep["trials"]:
        if "failure" in trial:
            say(f"{describe_options(trial['settings'])} failed: {trial['failure']}")
    say(f"The best setting on validation data, from one seed, is {describe_options(best)}.")


def _costs(row: dict[str, Any]) -> list[str]:
    return [decimal(round(row["bytes_down"] + row["bytes_up"])), f"{row['seconds']:,.1f} s"]


def write_comparison_files(folder: Path, comparison: Comparison) -> None:
    def write(name: str, columns: str, rows: Iterable[dict[str, Any]]) -> None:
        header = ["protocol", *columns.split()]
        with folders.new_file(folder / name) as draft:
            write_csv(draft, header, ([*map(row.get, header)] for row in rows))

    write("comparison.csv", _METHOD_COLUMNS, _rows(comparison, "methods"))
    write("differences.csv", _DIFFERENCE_COLUMNS, _rows(comparison, "differences"))
    write("clients.csv", _CLIENT_COLUMNS, _client_rows(comparison))
    with folders.new_file(folder / "comparison.md") as draft:
        draft.write_text(to_markdown(comparison_document(comparison, CLIENTS_ON_A_PAGE)), "utf-8")
    with folders.new_file(folder / "comparison.tex") as draft:
        draft.write_text(to_latex(comparison_document(comparison, max_clients=0)), "utf-8")


def _rows(comparison: Comparison, table: str) -> Iterator[dict[str, Any]]:
    for protocol, standing in comparison["protocols"].items():
        for row in standing[table]:
            low, high = row["interval"] or (None, None)
            yield dict(row, protocol=protocol, metric=comparison["metric"], low=low, high=high)


def _client_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for row in _rows(comparison, "methods"):
        for client, scores in row["clients"].items():
            for metric in (name for name in METRICS if name in scores):
                low, high = scores.get("intervals", {}).get(metric) or (None, None)
                flagged = metric in scores.get("flagged", ())
                cells = {"value": scores[metric], "low": low, "high": high, "flagged": flagged}
                yield {**row, **scores, "client": client, "metric": metric, **cells}
