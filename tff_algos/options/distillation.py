"""The options of the methods that distil between device prototypes: TAKFL, FedDF and FedET."""

import dataclasses
import logging
import math
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from keras_models.architectures.names import check_name
from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from keras_models.merging.lambdas import parse_lambdas
from keras_models.tasks.base import Task

_log = logging.getLogger("fedweave")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrototypeOptions(Options):
    """Options for `train` only. A script passes the models and the server's optimizer directly."""

    prototypes: tuple[str, ...] = option(
        (),
        "The device prototypes, smallest first and separated by commas, each as "
        "[NAME=]MODEL[:SHARE_OF_CLIENTS[:PARTICIPATION]]. By default three sizes of --model.",
    )
    server_learning_rate: float = option(
        1.0, "Learning rate with which the server applies each prototype's mean update.", least=0
    )
    server_momentum: float = option(
        0.0, "Momentum of that server step. Above 0, each prototype runs FedOpt.", least=0, below=1
    )


class Prototype(NamedTuple):
    """One entry of `--prototypes`: a kind of device, and the model that it trains."""

    name: str
    model: str
    share: float  # of all clients
    participation: float | None  # None divides --clients_per_round among the prototypes

    @classmethod
    def parse(cls, text: str) -> "Prototype":
        name, _, rest = text.rpartition("=")
        model, *numbers = (part.strip() for part in rest.split(":"))
        if numbers and (model == "hf" or numbers[0].isidentifier()):
            model += f":{numbers.pop(0)}"  # as in hf:org/name, or module:function
        try:
            share = float(numbers[0]) if numbers else 1.0
            participation = float(numbers[1]) if len(numbers) > 1 else None
        except ValueError:
            share, participation = math.nan, None
        is_valid = 0 <= share < math.inf and (participation is None or 0 < participation <= 1)
        if not is_valid or len(numbers) > 2:
            raise InputError(
                f"Can't read the prototype {text!r}. Write it like phone=mlp-64:0.3:0.2, where 0.3 "
                "is its share of the clients, and 0.2 (above 0, up to 1) is the share of its "
                "clients that train in a round."
            )
        return cls(name.strip() or model, check_name(model), share, participation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillationOptions(Options):
    lambda_words: ClassVar[tuple[str, ...]] = ()  # what `lambdas` may be instead of numbers

    lambdas: tuple[str, ...] = option(
        (),
        "Weight of each prototype as a teacher: one number per prototype, or such a row for each "
        "student. By default every client's model counts equally.",
    )
    distill_epochs: int = option(
        6, "Passes over the public data. With 0, each prototype only runs FedAvg.", least=0
    )
    distill_learning_rate: float = option(0.003, "Adam's learning rate in distillation.", least=0)
    distill_batch_size: int = option(128, "Public rows in a distillation step.", least=1)
    distill_scale: Literal["full", "search"] = option(
        "search",
        "How much of the change from distillation to keep. search keeps all, half, a quarter or "
        "none, whichever scores best on the server's validation rows. Without those it keeps all.",
    )

    def resolved(self, task: Task | type[Task], has_validation: bool) -> Self:
        """Checks that these options suit the task. Returns them without any search for which the
        server lacks validation rows."""
        chosen = {"teachers": getattr(self, "teachers", ""), "lambdas": "".join(self.lambdas)}
        for name, value in chosen.items():
            if not task.has_classes and value.startswith(("confidence", "adamerging")):
                raise InputError(
                    f"{name}={value} measures confidence in a class, so it is not for "
                    f"{task.kind}. Leave it out."
                )
        if self.distill_epochs and self.distill_scale == "search" and not has_validation:
            _log.info("The server has no labelled rows, so each distillation is kept in full.")
            return dataclasses.replace(self, distill_scale="full")
        return self

    def given_lambdas(self, count: int) -> np.ndarray | None:
        """Returns λ as [student, teacher] with rows that sum to 1, or None if it is not numbers."""
        if ",".join(self.lambdas) in (self.lambda_words or [""]):
            return None
        words = f", or one of {', '.join(self.lambda_words)}" if self.lambda_words else ""
        lengths = f"{count} numbers (one per prototype) or {count**2} (a row per student){words}"
        rows = count if len(self.lambdas) == count**2 else 1
        return np.broadcast_to(parse_lambdas(self.lambdas, (rows, count), lengths), (count, count))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherOptions(DistillationOptions):
    """Options of the methods whose students learn from a softened mix of teachers."""

    teachers: Literal["mean", "confidence", "aekd", "amtml"] = option(
        "mean", "How the clients' models are weighted when they are combined into a teacher."
    )
    temperature: float = option(3.0, "Softmax temperature of teachers and students.", least=0.01)
