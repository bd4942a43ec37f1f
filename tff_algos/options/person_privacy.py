"""What `--privacy_unit person` allows, its defaults, and how many noisy steps it takes.

It imports no TensorFlow, so a site can work out a run's cost from the options alone.
"""

import math
import statistics
from collections.abc import Collection, Mapping
from typing import Any

from keras_models.base.errors import InputError

# The methods whose clients read their rows only in the training loop. Each has the option that
# says how often a client runs the loop in a round, or None for once.
_SUPPORTED = {
    **dict.fromkeys(("fedavg", "fedprox", "fedopt", "ddome", "takfl", "feddf", "fedet")),
    "lss": "pool_size",
    "swa": "snapshots",
    "soups": "ingredients",
}
_PERSONAL = "each client keeps a model of its own, for which no ε is worked out"
_REFUSED = {
    "centralized": "it pools the rows",
    "ensemble": "a client may train several members in one round",
    "scaffold": "its controls would add each round's noise to all later rounds",
    "fedmix": "its clients send their label counts",
    "fedproto": "its clients send the mean of each class",
    "fedgen": "its clients use their label counts",
    **dict.fromkeys(
        ("pfedmoe", "standalone", "fedapen", "fedkd", "pflmoe", "fedbn", "finetune"), _PERSONAL
    ),
}
_UNKNOWN = "fedweave can't tell how often its clients train, or what else they read"
# One step a round, so that clients with different rows can't drift apart.
_DEFAULTS = {
    "rounds": 200,
    "local_epochs": 1,
    "steps_per_epoch": 1,
    "sampling_rate": 0.25,
    "gradient_clip": 1.0,
    "optimizer": "sgd",
    "schedule": "linear",
}
# The deviation that a run's noise would add up to in each weight, if the first rate were kept.
# The best rate differs a hundredfold between datasets, but this hardly does.
_TOTAL_NOISE = 0.18
_LONGEST_STEP = 4.0  # the rate times the clip. With many people, this limits the rate instead


def person_defaults(given: Mapping[str, Any], people: Collection[float]) -> dict[str, Any]:
    """Returns the defaults of a run that protects people. They replace the method's and the task's.

    Args:
        given: The options that the user passed.
        people: How many people each training client has. The counts must be public, or noisy.
    """
    defaults: dict[str, Any] = {**_DEFAULTS, "clients_per_round": len(people)}
    if given.get("method") == "lss":
        defaults["lambda_scale"] = "none"
    options = defaults | {name: value for name, value in given.items() if value is not None}
    if options["optimizer"] == "sgd":
        defaults["learning_rate"] = _default_rate(options, people)
    return defaults


def _default_rate(options: Mapping[str, Any], people: Collection[float]) -> float:
    def number(name: str) -> float:
        return float(options.get(name, 0))  # a flag's value is still text

    loop = number("sampling_rate"), int(number("local_epochs")), int(number("steps_per_epoch"))
    steps = max(number("rounds"), 1) * steps_per_training(*loop)
    # This estimate of the multiplier is within a tenth or so, and no ε depends on it.
    noise = number("noise_multiplier") or 4 * loop[0] * math.sqrt(steps) / number("epsilon") ** 0.9
    cohort = min(number("clients_per_round"), len(people))
    batch = loop[0] * cohort * max(statistics.fmean(people), 1)
    length = min(_TOTAL_NOISE * batch / (noise * math.sqrt(cohort * steps)), _LONGEST_STEP)
    return float(f"{length * (1 - number('momentum')) / (number('gradient_clip') or 1):.2g}")


def check_person_options(options: Mapping[str, Any]) -> None:
    """Refuses a run's options, with their defaults filled in, if ε would not hold for a person."""
    if (method := options["method"]) not in _SUPPORTED:
        raise InputError(
            f"{method} can't take --privacy_unit person: {_REFUSED.get(method, _UNKNOWN)}. "
            f"Choose one of {', '.join(_SUPPORTED)}."
        )
    problems = {
        "--gradient_clip 0: noise hides only gradients of a limited size. Pass a clip above 0": (
            not options["gradient_clip"]
        ),
        "--adapt: each client would vote on it without noise. Leave it out": options["adapt"],
        "--logit_adjustment: it trains on each client's exact label counts. Leave it out": (
            options["logit_adjustment"]
        ),
        "--class_weights: clipping each person's gradient would undo them. Leave them out": (
            options["class_weights"]
        ),
        "--strategy mirrored: a step's noise is added on one device. Leave it out": (
            options["strategy"] == "mirrored"
        ),
        "--lambda_scale gradient: it measures a gradient without noise. Leave it out": (
            options.get("lambda_scale") == "gradient"
        ),
        "--soup greedy: it chooses by exact scores on a client's rows. Leave it out": (
            options.get("soup") == "greedy"
        ),
    }
    for problem, is_present in problems.items():
        if is_present:
            raise InputError(f"--privacy_unit person can't take {problem}.")


def steps_per_training(sampling_rate: float, local_epochs: int, steps_per_epoch: int) -> int:
    """Returns how many noisy steps the training loop takes each time that a client runs it."""
    whole_epoch = round(1 / sampling_rate)
    return local_epochs * min(steps_per_epoch or whole_epoch, whole_epoch)


def noisy_steps(options: Mapping[str, Any]) -> int:
    """Returns how many noisy steps a client takes in one round, given all the run's options.

    Each step samples every person with the chance `sampling_rate`, and adds Gaussian noise of
    `noise_multiplier` times the most that one person can change the sum.
    """
    check_person_options(options)
    repeats = _SUPPORTED[options["method"]]
    loop = (options[name] for name in ("sampling_rate", "local_epochs", "steps_per_epoch"))
    return (options[repeats] if repeats else 1) * steps_per_training(*loop)
