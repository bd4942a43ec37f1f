"""A comparison's verdict in words."""

from collections.abc import Iterator
from typing import Any

from keras_models.tasks.metrics import METRICS
from pipelines.options.registry import ALONE
from pipelines.reports.text.clients import worst_client
from pipelines.reports.text.figures import PROTOCOLS, Answer, full_title, gap, span

_USES = {"new_clients": "new clients", "trained_clients": "the clients that trained"}


def recommended_row(comparison: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the recommended variant's test figures for the stated use, if it has any."""
    protocol = comparison.get("verdict", {}).get("protocol")
    rows = comparison["protocols"][protocol]["methods"] if protocol else []
    return next((row for row in rows if row["name"] == comparison["recommended"]), None)


def answers(comparison: dict[str, Any]) -> Iterator[Answer]:
    if not (verdict := comparison.get("verdict")):  # the first release gave none
        return
    name = comparison["recommended"]
    alone = comparison["variants"][name]["options"]["method"] == ALONE
    metric, shown = comparison["metric"], METRICS[comparison["metric"]]
    yield Answer(
        f"What to ship for {_USES[verdict['use']]}",
        name + " (each client alone)" * alone,
        verdict["reason"],
    )
    if row := recommended_row(comparison):
        ends = row["interval"]
        doubt = (
            f"The 95% interval is {span(ends, shown)}" if ends else "One repeat gives no interval"
        )
        value = f"{full_title(metric)} {shown.format(row['mean'])}"
        yield Answer("How good it is", value, f"{doubt}, {PROTOCOLS[verdict['protocol']]}.")
        if worst := worst_client(row["clients"], metric):
            yield worst
    if found := verdict["federated_or_alone"]:
        ahead, behind = (
            found[side]
            for side in ("federated", "alone")[:: 1 if shown.sign * found["mean"] >= 0 else -1]
        )
        words = {
            "federated": "federating is better",
            "alone": "alone is better",
            None: "no clear difference",
        }
        detail = f"In {full_title(metric)} {PROTOCOLS['own_test']}, {ahead} leads "
        detail += f"{behind} by {gap(found, shown)}."
        answer = words[found["better"]] if found["interval"] else "one repeat can't tell"
        yield Answer("Federated or alone", answer, detail)


def export_note(comparison: dict[str, Any]) -> str:
    if comparison["verdict"].get("at_sites"):
        return "Each site exports its own clients' models from its --state folder, as in:"
    whose = (
        "Each client has its own model. Export one"
        if comparison["verdict"]["model_by_client"]
        else "Export it"
    )
    which = f", as trained {comparison['repeats'][0]}," * (comparison["vary"] == "client")
    return f"{whose}{which} with:"
