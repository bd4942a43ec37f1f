"""Prints the results of the commands that list models, and that inspect, bless or use an export."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.tasks.registry import METRICS
from pipelines.reports.dataset import describe_features
from pipelines.reports.documents import printable, say, some, table
from pipelines.reports.text.coverage import listed
from pipelines.reports.text.figures import counted, describe_options
from pipelines.reports.text.operations import show_register
from pipelines.reports.text.privacy import privacy_guarantee
from tfx_artifacts.export import saved_model
from tfx_artifacts.release import blessing

_CHECKS = {
    "floor": "mean",
    "worst_floor": "worst clients",
    "served": "mean, against the served model",
    "worst_served": "worst clients, against the served model",
}
_ROWS = {"main": "validation clients", "validation": "validation rows", "test": "test rows"}
_MAX_FILES = 20


def show_models(catalog: dict[str, Any]) -> None:
    def cells(model: dict[str, Any]) -> list[str]:
        size = f"{model['parameters'] / 1e6:.2f}M"
        return [model["name"], model["takes"], model["in_full"], size]

    header = ["name", "input", "full name", "parameters"]
    say(f"Built-in models, sized for {catalog['sized_for']}:")
    table(header, map(cells, catalog["built_in"]), left=3)
    if catalog["pretrained"]:
        say("Pretrained models, downloaded at first use. Sizes leave out the head:")
        table(header, map(cells, catalog["pretrained"]), left=3)
    say(
        "Others:   hf:ORG/NAME or ./FOLDER (a ResNet, ViT, BERT or GPT-2), FILE.keras,",
        "          MODULE:FUNCTION",
        "Changes:  mlp-64-32 (other sizes), resnet18+gn (group norm), vit-base+frozen,",
        "          bert-tiny+lora (or +lora4, by rank), dinov2-small+56px (resizes images)",
    )


def show_export(export: dict[str, Any]) -> None:
    which = f" ({export['prototype']})" if export["prototype"] else ""
    say(
        f"{export['path']} holds {export['method']}{which}, from round {export['rounds']}.",
        f"Signatures: {', '.join(export['signatures'])}",
        f"Inputs: {some([feature['input'] for feature in export['features']])}",
        *describe_features(export),
        *describe_calibration(export),
    )
    if export["privacy"]:
        say(privacy_guarantee(export["privacy"]))
    for title, name in (("Model card", saved_model.MODEL_CARD), ("TFLite", saved_model.TFLITE)):
        if (file := Path(export["path"], name)).exists():
            say(f"{title}: {file}")
    if verdict := blessing.read(saved_model.Export(Path(export["path"]))):
        say("Blessed." if verdict["blessed"] else f"Not blessed: {blessing.failures(verdict)}.")


def describe_calibration(export: dict[str, Any]) -> Iterator[str]:
    calibration = export["calibration"] or {}
    rows = f"on {calibration.get('validation_rows', 0):,} validation rows"
    if temperature := calibration.get("temperature"):
        yield f"Probabilities are calibrated by a temperature of {temperature:.3g}, chosen {rows}."
    if threshold := calibration.get("threshold"):
        how = f", chosen for {calibration['rule']} {rows}" if calibration.get("rule") else ""
        positive = export["classes"][calibration.get("positive", 1)]
        yield f"The answer is {positive} from a probability of {threshold:.3g}{how}."
        if calibration.get("at_usual_mix"):
            yield "That is the probability before it is corrected for the client's label mix."


def show_generated(generated: dict[str, Any]) -> None:
    """Prints only the text to standard output, with its tabs, so that it can be piped."""
    if "experts" in generated:
        shares = zip(generated["experts"], generated["shares"], strict=True)
        writers = " and ".join(f"expert {expert} ({share:.0%})" for expert, share in shares)
        print(f"Written by {writers}.", file=sys.stderr)
    print("\t".join(map(printable, (generated["prompt"] + generated["text"]).split("\t"))))


def kind_of_feature(feature: dict[str, Any]) -> str:
    """Names the type of an input, such as "number" or "image 28×28×1"."""
    if "date_order" in feature:
        return "date, in days since 1970"
    return f"{feature['type']} {'×'.join(map(str, feature.get('shape', ())))}".strip()


def show_verdict(verdict: dict[str, Any]) -> None:
    score = METRICS[verdict["metric"]].format
    rows = []
    for check in verdict["checks"]:
        name, result = check["name"], "passed" if check["passed"] else "FAILED"
        rows.append([name, _CHECKS[name], score(check["score"]), score(check["needed"]), result])
    table(["check", "", verdict["metric"], "needed", ""], rows, left=2)
    if verdict["against"] and not verdict["against"]["version"]:
        say("Nothing is served yet, so there was no model to compare with.")
    if len(scores := verdict.get("score_by_client", {})) > 1:
        higher = METRICS[verdict["metric"]].higher_is_better
        worst = sorted(scores, key=scores.get, reverse=not higher)[:3]
        named = ", ".join(f"{name} ({score(scores[name])})" for name in worst)
        say(f"The worst clients are {named}.")
    if left_out := verdict.get("left_out"):
        say(
            f"The scores leave out {listed(left_out)}, where too few people stand behind "
            f"{verdict['metric']}, or no other site hides it."
        )
    if estimated := verdict.get("estimated_guesses"):
        say(
            f"At {counted(estimated, 'site')}, the constant guess's score would show a rare class. "
            "It is estimated there, but whether the model beats it is exact."
        )
    outcome = "blessed" if verdict["blessed"] else "NOT blessed"
    clients = f" ({counted(verdict['clients'], 'client')})" if verdict["clients"] else ""
    say(f"{verdict['path']} is {outcome}. It was scored on {_ROWS[verdict['share']]}{clients}.")


def show_rollback(restored: Path) -> None:
    say(f"The version to serve is now {restored}")


def show_lineage(traced: dict[str, Any]) -> None:
    if "models" in traced:
        show_register(traced["models"])
        return
    for role, describe in _LINEAGE.items():
        if node := traced.get(role):
            say(f"{role:<11}{node['path']}" if role != "inputs" else role)
            say(*(f"{'':<11}{line}" for line in describe(node) if line))
    if traced["sites"] != [] or "model" not in traced:
        named = "not recorded" if traced["sites"] is None else listed(traced["sites"]) or "none"
        say(f"{'sites':<11}{named}")
    if traced["withdrawn"]:
        say(f"{'withdrawn':<11}{listed(traced['withdrawn'])}")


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
    against = f", against version {rival}" if rival else ""
    return [f"{outcome}, with {score}{against}", _options(node)]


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
