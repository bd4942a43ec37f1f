"""What `--privacy_unit person` allows, its defaults, and how many noisy steps it takes.

It imports no TensorFlow, so a site can work out a run's cost from the options alone.
"""

from collections.abc import Mapping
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


def person_defaults(given: Mapping[str, Any], people: float) -> dict[str, Any]:
    """Returns the defaults of a run that protects people. They replace the method's and the task's.

    Args:
        given: The options that the user passed.
        people: How many people train, at all clients together. It must be public, or noisy.
    """
    defaults: dict[str, Any] = {
        "rounds": 100,
        "local_epochs": 1,
        "steps_per_epoch": 0,
        "sampling_rate": 1.0,
        "gradient_clip": 1.0,
        "optimizer": "sgd",
    }
    if given.get("optimizer", "sgd") == "sgd":
        defaults["learning_rate"] = 1.0
    return defaults | ({"lambda_scale": "none"} if given.get("method") == "lss" else {})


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
        "--adapt: it trains on each client's exact label counts. Leave it out": options["adapt"],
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
