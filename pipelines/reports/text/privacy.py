"""The sentences that state a run's privacy, in its report, its export and its model card."""

import math
from typing import Any

from keras_models.tasks.registry import METRICS, main_metric, task_class
from pipelines.runs.accounting import rounded_up

Statement = dict[str, Any]  # as `Ledger.statement` gives it


def privacy_guarantee(privacy: Statement) -> str:
    whom = "person" if privacy["unit"] == "person" else "training client"
    return (
        f"Each {whom} has differential privacy with ε = {rounded_up(privacy['epsilon'])} and "
        f"δ = {privacy['delta']:.3g}."
    )


def privacy_mechanism(privacy: Statement) -> str:
    fitted = "the preprocessing, and " if privacy["statistics_noise"] else ""
    covers = f"That covers {fitted}{privacy['releases']:,} rounds and scores"
    rate, noise = f"{privacy['sampling_rate']:.3g}", f"{privacy['noise_multiplier']:g}"
    if privacy["unit"] == "person":
        return (
            f"{covers}, over about {privacy['people']:,} people. A person joins each step of a "
            f"client with probability {rate}. Gradients are clipped to "
            f"{privacy['gradient_clip']:g}, and each client adds noise of {noise} times that."
        )
    return (
        f"{covers}, over {privacy['clients']:,} clients. A client joins each round with "
        f"probability {rate}. Updates are clipped to {privacy['update_clip']:g}, and the server "
        f"adds noise of {noise} times that."
    )


def privacy_not_covered(privacy: Statement) -> str:
    outline = (
        "ε does not cover the server's own rows or a test split, the column names and types, the "
        "list of classes, or which clients there are."
    )
    if privacy["unit"] != "person":
        return outline
    return f"{outline} A person is the rows of one --group_column value at one client, or one row."


def privacy_estimate(privacy: Statement, summary: dict[str, Any]) -> str:
    """Says how much noise there is in the run's `own_test` score."""
    scores, unit = summary["protocols"].get("own_test", {}), privacy["unit"]
    if unit == "person" and task_class(summary["task"]).compares_rows:
        return (
            f"own_test has no score, since {main_metric(summary['task'])} compares people, and ε "
            "protects each one. Score the export on rows of your own, with `fedweave bless`."
        )
    members, deviation = privacy["sampling_rate"] * privacy["clients"], privacy["noise_multiplier"]
    if privacy["score_noise"]:
        deviation = privacy["score_noise"] * math.sqrt(privacy["clients"])
        members = scores.get("people", privacy["clients"])
    share = min(deviation / max(members, 1), 0.5)
    noise = f"{100 * share:.2g} points"
    if limit := scores.get("limit"):
        metric = main_metric(summary["task"])
        number = METRICS[metric].format
        if privacy["score_noise"] and metric == "rmse":  # the noise is on its square
            share = min(math.sqrt(share), share * limit / scores[metric])
        noise = f"{number(share * limit)}. No {unit}'s score counts as more than {number(limit)}"
    whose = "people" if unit == "person" else "clients"
    return f"own_test is estimated from about {members:,.0f} {whose}, with noise of about {noise}."
