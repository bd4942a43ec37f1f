"""Turns what any release stored into today's format, in memory, as it is read.

This is the only module that knows of earlier formats. To change a format, raise its number in
`VERSIONS`, teach its function here to convert the earlier shape, and add a set to `tests/stored`.
A function gets content of any earlier version, so it adds only what is missing.
"""

import functools
import json
import logging
from collections.abc import Callable
from typing import Any

from keras_models.architectures.names import Name

Content = dict[str, Any]

VERSIONS = {
    "dataset": 7,
    "run": 10,
    "summary": 7,
    "checkpoint": 1,
    "adaptation": 1,
    "ledger": 3,
    "budget": 1,
    "export": 7,
    "blessing": 1,
    "push": 1,
    "pipeline": 1,
    "sweep": 1,
    "candidates": 1,
    "comparison": 4,
    "kit": 2,
    "authority": 1,
    "presence": 1,
    "register": 1,
    "site": 2,
    "health": 1,
    "messages": 1,
    "states": 1,
    "demo": 1,
}

# Each option below has the value that describes what was done before the option existed.
_PARTITION_OPTIONS: Content = {
    **dict.fromkeys(["encoding", "split", "image", "validation_share", "bit_depth"]),
    **dict.fromkeys(["group_column", "horizon", "history", "season"]),
    "task": "classification",  # whatever the labels look like
    "no_header": False,
    "rename_labels": [],
    "missing_values": [],
    "may_differ": [],
    "columns": [],
}
_TRAIN_OPTIONS: Content = {
    **dict.fromkeys(["min_sites", "ray_address", "preset", "loss", "server_data", "patience"]),
    "round_timeout": 60.0,
    "log_clients": False,
    "steps_per_epoch": 0,
    "precision": "float32",
    "compile": "off",
    "privacy_unit": "client",
    "sampling_rate": None,
    "sites": [],
    "unseen_sites": [],
    "allow_withdrawn": False,
    "average_weights": False,
    **dict.fromkeys(["logit_adjustment", "metric_function", "task"]),
}
_DDOME_OPTIONS: Content = {
    **dict.fromkeys(["commitment", "groups"]),
    "server_momentum": 0.0,
    "gate_decay_every": 1,
    "trial_rounds": 30,
    "common_rounds": 30,
    "expert_models": [],
    "budgets": [],
    "group_rounds": 1,
    "cached_experts": 0,
    "cache_rounds": 10,
    "new_experts": 0,
}
# A method is recognised by an option that only it has, so that users' subclasses count too.
_METHOD_OPTIONS: dict[str, Content] = {
    "anchors_per_expert": _DDOME_OPTIONS,
    "distill_epochs": {"distill_scale": "full"},
    "entropy_bonus": {"served_gates": 0},
}
_PRIVACY: Content = {
    **dict.fromkeys(["score_noise", "statistics_noise", "people"]),
    "unit": "client",
    "steps": 1,
}
# None says that the usual values of a column were not recorded.
_USUAL_VALUES = {
    "number": dict.fromkeys(["missing_share", "low", "high", "magnitude"]),
    "category": dict.fromkeys(["missing_share", "unknown_share", "vocabulary"]),
}


def upgraded(kind: str, content: Content) -> Content:
    """Converts stored content to today's version of its format.

    Args:
        kind: A key of `VERSIONS`.
        content: A manifest, summary or comparison, with a `version` that is today's or earlier.

    Returns:
        Content of today's shape and version. The argument is left unchanged.
    """
    if content["version"] == VERSIONS[kind]:
        return content
    return {**_CONVERTERS[kind](content), "version": VERSIONS[kind]}


def upgraded_rebuild(rebuild: Content) -> Content:
    """Converts an export's `rebuild.json`, which holds parts of its run's manifest."""
    return _map_objects(_model_spec, {**rebuild, "predictor": _predictor(rebuild["predictor"])})


def upgraded_clients(clients: list[Content]) -> list[Content]:
    """Converts a dataset's `clients.json`. Until version 3, each row was a person, and each of a
    site's clients was listed by itself."""
    return [
        {**({"clients": 1} if "site" in client else {}), "people": client["shares"], **client}
        for client in clients
    ]


def _dataset(manifest: Content) -> Content:
    options = _PARTITION_OPTIONS | manifest["options"]
    added: Content = {"group": None, "left_out": [], "giveaways": [], "lists_labels": False}
    if manifest.get("sites"):
        added |= {"held_out_sites": [], "refusing_sites": [], "splits": {}}
    else:
        added["packs"] = []  # each part has a file of its own
    manifest = {**added, **with_task_and_features(manifest), "options": options}
    if manifest["version"] > 1:
        return manifest
    named = manifest["named_clients"]
    server_rows = sum(
        manifest["pools"][pool]["examples"] for pool in ("pretrain", "validation", "public")
    )
    return {
        **manifest,
        "server_rows_from_clients": server_rows if named and not options["server_data"] else 0,
        # One client's rows affected how the others' were split, which a private run warns of.
        "clients_split_together": named,
    }


def _run(manifest: Content) -> Content:
    options = _TRAIN_OPTIONS | manifest["options"]
    if manifest["version"] >= 8:  # since then, only options were added
        return {**manifest, "options": options}
    for telltale, added in _METHOD_OPTIONS.items():
        if telltale in options:
            options = added | options
    added = {"choice": None, "plan": {}, "server_rows_from_clients": None, "left_out": []}
    added |= {"sites": None, "kit": None, "splits": {}}  # not recorded
    manifest = {**added, **with_task_and_features(manifest)}
    predictor = _predictor(manifest["predictor"])
    adapts = options["adapt"] and manifest["task"]["kind"] == "classification"
    if adapts and "adaptation" not in predictor:
        # At first `--adapt` fitted nothing, and always applied the client's label mix in full.
        predictor = {**predictor, "adaptation": {"label_mix": 1.0}}
        _warn_of_adapt()
    plan = manifest["plan"]
    if options["adapt"]:  # it also changed the training
        options, plan = options | {"logit_adjustment": True}, plan | {"learns_no_label_mix": True}
    elif options["class_weights"] and options["logit_adjustment"]:  # the weights switched it off
        options["logit_adjustment"] = None
    if plan.get("experts") == 1:  # a lone expert ignored this rate
        options["server_learning_rate"] = None
    changed = {"options": options, "plan": plan, "predictor": predictor}
    return _map_objects(_model_spec, manifest | changed)


@functools.cache  # a command reads the manifest several times
def _warn_of_adapt() -> None:
    logging.getLogger("fedweave").warning(
        "This run's --adapt is from a release that estimated a client's label mix in another way. "
        "Its weights are unchanged, but its adapted predictions and scores may differ."
    )


def _predictor(spec: Content) -> Content:
    is_routed = spec["kind"] == "routed"
    return {"groups": None, "budgets": [], "other_models": [], **spec} if is_routed else spec


def _export(manifest: Content) -> Content:
    # These exports mark an unfamiliar client by `scores` of zero.
    familiarity = ["route", "scores"] if "route" in manifest["signatures"] else None
    added: Content = {
        "adaptation": None,
        "calibration": None,
        "familiarity": familiarity,
        "sites": None,
        "splits": {},
    }
    return added | _with_privacy(with_task_and_features(manifest))


def _with_privacy(content: Content) -> Content:
    privacy = content.get("privacy")
    return {**content, "privacy": _PRIVACY | privacy} if privacy else content


def with_task_and_features(manifest: Content) -> Content:
    """Converts the parts that all manifests share, and that an exported `.keras` file has too."""
    task = manifest.get("task") or {"kind": "classification", "names": manifest["classes"]}
    features = [_USUAL_VALUES.get(column["type"], {}) | column for column in manifest["features"]]
    for feature in features:
        feature.pop("farthest_outlier", None)  # a single cell, which no new export may get
    return {**manifest, "task": task, "features": features}


def _map_objects(convert: Callable[[Content], Content], content: Content) -> Content:
    """Applies `convert` to every JSON object in `content`, at any depth."""
    return json.loads(json.dumps(content), object_hook=convert)


def _model_spec(content: Content) -> Content:
    """Converts an object if it is a `ModelSpec`."""
    if content.keys() >= {"name", "input_shape", "classes", "pixels", "config"}:
        return {"task": None, "table_width": 0, **content, "config": _model_config(content)}
    return content


def _model_config(spec: Content) -> Content | None:
    """Converts the config of a user's model, which had a version of its own until it had a
    `library`. Before that, every model was one of Keras 2."""
    name = Name.parse(spec["name"])
    if not name.is_own:
        return spec["config"]
    config = {key: value for key, value in spec["config"].items() if key != "version"}
    if "library" in config:
        return config
    if "version" not in spec["config"]:
        if name.kind == "function":
            config = _map_objects(_without_forced_training, config)
        config["plain_reading"] = True
    if "shapes" in config:  # its function is called again
        config = {"whole": False, "imports_keras_2": True, **config}
    return {**config, "library": "tf_keras"}


def _without_forced_training(call: Content) -> Content:
    """Removes `training=True` from the call of a layer. It was stored for a subclassed model whose
    `call` had that default, and made its predictions random."""
    return {key: value for key, value in call.items() if key != "training" or value is not True}


def _ledger(manifest: Content) -> Content:
    unknown = dict.fromkeys(["statistics", "score_noise", "label_counts", "people", "rounds"])
    # Two releases were held back, for the scores at the start and at the end.
    return {"held_back": 2, "steps": 1, **unknown, **manifest}


def _summary(summary: Content) -> Content:
    return {
        "task": "classification",
        "adaptation": None,
        "kept_round": summary["rounds"],
        "left_out": [],
        "choice": None,
        "kinds": None,
        **_scores(_with_privacy(summary)),
        "validation": summary["validation"] and _scores(summary["validation"]),
        "protocols": {name: _scores(scores) for name, scores in summary["protocols"].items()},
    }


def _scores(scores: Content) -> Content:
    scores = dict(scores)
    if "majority_accuracy" in scores:
        scores.setdefault("trivial", {"accuracy": scores["majority_accuracy"]})
        del scores["majority_accuracy"]
    if "prototypes" in scores:
        members = scores["prototypes"].items()
        scores["prototypes"] = {name: member and _scores(member) for name, member in members}
    return scores


def _comparison(comparison: Content) -> Content:
    if "protocols" not in comparison:  # the folder's manifest, which only marks it
        return comparison
    protocols = {
        name: {"constant": None, "baselines": {}, **table}
        for name, table in comparison["protocols"].items()
    }
    comparison = {**comparison, "protocols": protocols}
    if "verdict" in comparison:
        verdict = comparison["verdict"] and {
            "score": None,
            "constant": None,
            **comparison["verdict"],
        }
        return {"worst_tenth_metric": comparison["metric"], **comparison, "verdict": verdict}
    options = [variant["options"] for variant in comparison["variants"].values()]
    return {
        **comparison,
        "task": "classification",
        **dict.fromkeys(["recommended", "verdict", "differs", "server_examples"]),  # not recorded
        "worst_tenth_metric": "accuracy",
        "same_clients": comparison["vary"] != "partition",
        "private": any(asked.get("epsilon") or asked.get("noise_multiplier") for asked in options),
        "protocols": {
            name: {**table, "methods": [{**row, "clients": {}} for row in table["methods"]]}
            for name, table in comparison["protocols"].items()
        },
        "dropped": {},
        "skipped": {},
    }


def _kit(manifest: Content) -> Content:
    """The signing key was discarded, and a site's own key was also its file's secret."""
    if manifest.get("site"):
        return {**manifest, "key_is_secret": True}
    return {**manifest, "authority": None, "issued": {}}


def _site(manifest: Content) -> Content:
    return {**manifest, "earlier_secrets": []}


_CONVERTERS: dict[str, Callable[[Content], Content]] = {
    "dataset": _dataset,
    "run": _run,
    "summary": _summary,
    "ledger": _ledger,
    "export": _export,
    "comparison": _comparison,
    "kit": _kit,
    "site": _site,
}
