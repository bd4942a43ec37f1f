"""The sentences that state a private run's guarantee, in reports and in model cards."""

import math
from typing import Any

from keras_models.tasks.metrics import main_metric
from keras_models.tasks.registry import METRICS

NOT_COVERED = (
    "ε does not cover the server's own rows, the column names, types and classes, or which "
    "clients there are."
)


def guarantee(privacy: dict[str, Any]) -> str:
    epsilon = math.ceil(100 * privacy["epsilon"]) / 100  # never understated
    return (
        f"Each training client has differential privacy with ε = {epsilon:g} and "
        f"δ = {privacy['delta']:.3g}."
    )


def estimate(privacy: dict[str, Any], summary: dict[str, Any]) -> str:
    """Says how much noise there is in the run's `own_test` score."""
    cohort = privacy["sampling_rate"] * privacy["clients"]
    share = min(privacy["noise_multiplier"] / cohort, 0.5)
    noise = f"{100 * share:.2g} points"
    if limit := summary["protocols"].get("own_test", {}).get("limit"):
        number = METRICS[main_metric(summary["task"])].format
        noise = f"{number(share * limit)}. No client's score counts as more than {number(limit)}"
    return f"own_test is estimated from about {cohort:,.0f} clients, with noise of about {noise}."


def mechanism(privacy: dict[str, Any]) -> str:
    return (
        f"That covers {privacy['releases']:,} noisy sums over {privacy['clients']:,} clients. A "
        f"client joins each sum with probability {privacy['sampling_rate']:.3g}. Updates are "
        f"clipped to {privacy['update_clip']:g}, and the noise multiplier is "
        f"{privacy['noise_multiplier']:g}."
    )
