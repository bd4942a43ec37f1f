"""Prints the results of `bless`, `rollback`, `lineage` and `run`."""

from pathlib import Path
from typing import Any

from keras_models.tasks.registry import METRICS
from pipelines.reports.document.terminal import say, table
from pipelines.reports.text.figures import counted, describe_options
from tfx_artifacts.release import blessing

_CHECKS = {
    "floor": "mean",
    "worst_floor": "worst clients",
    "served": "mean, against the served model",
    "worst_served": "worst clients, against the served model",
}
_ROWS = {"main": "validation clients", "validation": "validation rows", "test": "test rows"}
_MAX_FILES = 20


def show_verdict(verdict: dict[str, Any]) -> None:
    score = METRICS[verdict["metric"]].format
    rows = [
        [
            *(check["name"], _CHECKS[check["name"]]),
            *(score(check["score"]), score(check["needed"])),
            "passed" if check["passed"] else "FAILED",
        ]
        for check in verdict["checks"]
    ]
    table(["check", "", verdict["metric"], "needed", ""], rows, left=2)
    if verdict["against"] and not verdict["against"]["version"]:
        say("Nothing is served yet, so there was no model to compare with.")
    if len(scores := verdict.get("score_by_client", {})) > 1:
        higher = METRICS[verdict["metric"]].higher_is_better
        worst = sorted(scores, key=scores.get, reverse=not higher)[:3]
        named = ", ".join(f"{name} ({score(scores[name])})" for name in worst)
        say(f"The worst clients are {named}.")
    outcome = "blessed" if verdict["blessed"] else "NOT blessed"
    clients = f" ({counted(verdict['clients'], 'client')})" if verdict["clients"] else ""
    say(f"{verdict['path']} is {outcome}. It was scored on {_ROWS[verdict['share']]}{clients}.")


def show_rollback(restored: Path) -> None:
    say(f"The version to serve is now {restored}")


def show_lineage(traced: dict[str, Any]) -> None:
    for role, describe in _LINEAGE.items():
        if node := traced.get(role):
            say(f"{role:<11}{node['path']}" if role != "inputs" else role)
            say(*(f"{'':<11}{line}" for line in describe(node) if line))


def show_pipeline(result: dict[str, Any]) -> None:
    if result["stages"]["bless"]["state"] == "done" or not result["blessed"]:
        show_verdict(result["verdict"])
    for name, stage in result["stages"].items():
        say(f"{name:<11}{stage['state']:<13}{stage['path']}")


def _options(node: dict[str, Any]) -> str:
    return describe_options(node.get("options", {}))


def _blessing(node: dict[str, Any]) -> list[str]:
    outcome = "blessed" if node["blessed"] else f"failed {blessing.failures(node)}"
    rival = (node["against"] or {}).get("version")
    score = f"{node['metric']} {METRICS[node['metric']].format(node['checks'][0]['score'])}"
    return [
        f"{outcome}, with {score}" + (f", against version {rival}" if rival else ""),
        _options(node),
    ]


def _files(node: dict[str, Any]) -> list[str]:
    files, more = node["files"][:_MAX_FILES], len(node["files"]) - _MAX_FILES
    lines = ["{path} ({bytes:,} bytes, SHA-256 {sha256})".format(**file) for file in files]
    return [*lines, f"and {more:,} more, which --json lists" if more > 0 else ""]


_LINEAGE = {
    "pushed": lambda node: [f"at {node['recorded']}"],
    "blessing": _blessing,
    "model": lambda node: [f"model_id {node['model_id']}", _options(node)],
    "evaluation": lambda node: [
        f"{name} {METRICS[name].format(node[name])} on {node['protocol']}"
        for name in METRICS
        if name in node
    ],
    "run": lambda node: [f"{node['method']}, after {node['rounds']} rounds", _options(node)],
    "dataset": lambda node: [f"fingerprint {node['fingerprint'] or 'withheld'}", _options(node)],
    "inputs": _files,
}
