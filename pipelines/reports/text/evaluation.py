"""Prints what `evaluate` returns: a run's summary, or an export's scores on other rows."""

from collections.abc import Iterator
from typing import Any

from keras_models.tasks.registry import METRICS, task_class
from pipelines.reports.documents import Answer, Block, Document, Section, Table, print_document
from pipelines.reports.text.coverage import describe_coverage, listed
from pipelines.reports.text.figures import (
    CLIENTS_IN_A_TERMINAL,
    CLIENTS_ON_A_PAGE,
    client_notes,
    client_table,
    counted,
    describe_baselines,
    full_title,
)
from pipelines.reports.text.run import describe_precision, show_summary, trivial_score

_MOST_CLASSES = 10
_TITLES = {
    "unseen_clients": "{who} that never trained it, on all their rows",
    "own_test": "{who} that train, on their test rows",
}


def show_evaluation(result: dict[str, Any]) -> None:
    if result["format"] != "fedweave.evaluation":
        show_summary(result)
        return
    who, metric = "Sites" if "sites" in result else "Clients", result["metric"]
    sections = [
        Section(_TITLES[protocol].format(who=who), [*_blocks(result, scores)])
        for protocol, scores in result["protocols"].items()
    ]
    notes: list[Block] = [*result["left_out"], *describe_coverage(result), *result["notes"]]
    if result["is_private"]:
        notes.append("These scores are exact, and ε does not cover them. They were not saved.")
    scores, score = result["protocols"][result["protocol"]], METRICS[metric].format
    detail = f"That is the mean over the {_TITLES[result['protocol']].format(who=who.lower())}."
    is_estimate = scores.get("coverage", {}).get("partial")  # at a site with a rare class
    if (trivial := scores["trivial"].get(metric)) is not None and not is_estimate:
        detail += f" {task_class(result['task']).guess_name} gets {score(trivial)}."
    detail += describe_baselines(scores, metric)
    answer = Answer(result["path"], f"{full_title(metric)} {score(scores[metric])}", detail)
    print_document(Document("Evaluation", [*notes, answer], sections))


def _blocks(result: dict[str, Any], scores: dict[str, Any]) -> Iterator[Block]:
    task, pooled = task_class(result["task"]), scores["pooled"]
    if clients := scores["clients"]:
        most = CLIENTS_ON_A_PAGE if "sites" in result else CLIENTS_IN_A_TERMINAL
        yield client_table(clients, result["metric"], most)
        yield from client_notes(clients, most, "--json")
    metrics = [name for name in task.metrics if name in scores]
    ways = {"mean over clients": scores, f"{counted(pooled['examples'], 'row')} pooled": pooled}
    rows = [
        [way, *(METRICS[n].format(of.get(n)) for n in metrics), trivial_score(of, task.kind)]
        for way, of in ways.items()
    ]
    is_one_client = scores.get("coverage", {"clients": len(clients)})["clients"] == 1
    header = ["figures", *(METRICS[name].title for name in metrics), task.trivial_title]
    yield Table(header, rows[:1] if is_one_client else rows)
    if 0 < len(recalls := pooled.get("recall_by_class", {})) <= _MOST_CLASSES:
        each = (
            f"{METRICS['accuracy'].format(share)} of {name!r}" for name, share in recalls.items()
        )
        yield f"Pooled over rows, it finds {listed([*each])}."
    yield from describe_precision(pooled)
