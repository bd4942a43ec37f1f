"""The defaults of a next-token run, and the options that it can't take."""

from collections.abc import Mapping
from typing import Any

from keras_models.architectures.names import AS_IS, Name
from keras_models.base.errors import InputError
from keras_models.base.options import Options
from pipelines.options.training import TrainOptions
from tff_algos.options.local import LocalOptions

DEFAULT_MODEL = "gpt"
# A client's text is thousands of windows, so a round takes only some, and averages sooner.
_DEFAULTS = {"rounds": 40, "local_epochs": 1, "steps_per_epoch": 16, "batch_size": 4}
_PRETRAINED = {"rounds": 5, "steps_per_epoch": 8, "pretrain_steps": 0}
# Adam scales each client's steps apart, so their mean is biased where clients' texts differ.
_SGD = {"optimizer": "sgd", "learning_rate": 0.4, "gradient_clip": 1.0}
# A window is many rows to a student, so the usual passes would cost ten times the clients' work.
_DISTILLING = {"distill_epochs": 1, "distill_batch_size": 32, "distill_learning_rate": 0.001}


def defaults(names: list[str], given: Mapping[str, Any], method: Options) -> dict[str, Any]:
    """Returns the defaults that replace a method's own, given the models and the user's options."""
    trained = [Name.parse(name) for name in names if not name.startswith(AS_IS)]
    if any(name.kind == "pretrained" for name in trained):
        return _DEFAULTS | _PRETRAINED
    usual = _DEFAULTS | {name: own for name, own in _DISTILLING.items() if hasattr(method, name)}
    if given.get("optimizer") == "adam":
        return usual | {"learning_rate": 0.002}
    return usual | _SGD | ({"learning_rate": 0.1} if given.get("momentum") else {})


def check_options(train: TrainOptions, local: LocalOptions) -> None:
    for flag, value in (("encoder", train.encoder), ("augment", local.augment)):
        if value:
            raise InputError(f"--{flag} is not for next tokens. Leave it out.")
    if train.secure_sum and not local.steps_per_epoch:
        raise InputError(
            "A secure sum needs a bound on a client's windows of text. Set --steps_per_epoch."
        )
