"""Describes how `train` chose its options, while it runs and in its report."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.filesize import decimal

from keras_models.tasks.registry import METRICS
from pipelines.reports.documents import Block, Code, Table
from pipelines.reports.text.figures import counted, full_title

_PHRASES = {
    "model": "{}",
    "learning_rate": "rate {}",
    "server_momentum": "server momentum {}",
    "logit_adjustment": "logit adjustment",
    "pretrain_steps": "pretraining",
    "average_weights": "averaged weights",
    "rounds": "{} rounds",
}


def describe_settings(settings: Mapping[str, Any]) -> str:
    phrases = [text.format(settings[name]) for name, text in _PHRASES.items() if settings.get(name)]
    return ", ".join(phrases) or "the given options"


def describe_trial(trial: Mapping[str, Any]) -> str:
    scores = trial.get("scores", {}).items()
    figures = ", ".join(f"{full_title(name)} {METRICS[name].format(v)}" for name, v in scores)
    return f"{describe_settings(trial['settings'])}: {trial.get('failure', figures)}"


def choice_blocks(choice: Mapping[str, Any], *, brief: bool) -> Iterator[Block]:
    """Says what was chosen, and which flags repeat it. Unless `brief`, it lists every trial."""
    trials, cost = choice["trials"], choice["cost"]
    tried = [*dict.fromkeys(describe_settings(trial["settings"]) for trial in trials)]
    if trials:
        yield (
            f"The run tried {counted(len(tried), 'setting')}, and chose by "
            f"{full_title(choice['metric'])} on validation data: "
            f"{describe_settings(choice['settings'])}."
        )
    for trial in (trial for trial in trials if "failure" in trial):
        yield f"It could not train {describe_trial(trial)}"
    yield from choice["notes"]
    yield "To train the same model without choosing, pass these flags:"
    yield Code(choice["flags"])
    if cost and cost["local_steps"]:
        traffic = decimal(cost["bytes_down"] + cost["bytes_up"])
        yield f"The other trials took {cost['local_steps']:,} local steps, and sent {traffic}."
    if trials and not brief:
        yield _trials_table(trials, tried, choice["metric"])


def _trials_table(trials: list[Mapping[str, Any]], tried: list[str], metric: str) -> Table:
    """Has a row for each setting, whose cells end where it was dropped."""
    rungs = sorted({trial["rounds"] for trial in trials})
    cells = {
        (describe_settings(trial["settings"]), trial["rounds"]): (
            "failed" if "failure" in trial else METRICS[metric].format(trial["scores"][metric])
        )
        for trial in trials
    }
    rows = [[name, *(cells.get((name, rounds), "") for rounds in rungs)] for name in tried]
    return Table([f"{full_title(metric)} of", *(counted(n, "round") for n in rungs)], rows)
