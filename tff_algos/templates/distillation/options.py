import dataclasses
from typing import ClassVar, Literal

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from keras_models.merging.lambdas import parse_lambdas
from keras_models.tasks.metrics import CLASSIFICATION


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillationOptions(Options):
    lambda_words: ClassVar[tuple[str, ...]] = ()  # what `lambdas` may be instead of numbers

    lambdas: tuple[str, ...] = option(
        (),
        "Prototypes' weights: one per teacher or a row per student. Default: clients are equal.",
    )
    distill_epochs: int = option(
        6, "Passes over the public data. 0 is FedAvg per prototype.", least=0
    )
    distill_learning_rate: float = option(0.003, "Adam's learning rate in distillation.", least=0)
    distill_batch_size: int = option(128, "Public rows in a distillation step.", least=1)
    distill_scale: Literal["full", "search"] = option(
        "full", "Keep each distillation in full, or as much as the server's validation rows favour."
    )

    @property
    def searches_scale(self) -> bool:
        return self.distill_scale == "search" and self.distill_epochs > 0

    def require_task(self, kind: str) -> None:
        """Refuses the settings that compare a row's class probabilities, where it has none."""
        chosen = {"teachers": getattr(self, "teachers", ""), "lambdas": "".join(self.lambdas)}
        for name, value in chosen.items():
            if kind != CLASSIFICATION and value.startswith(("confidence", "adamerging")):
                raise InputError(
                    f"{name}={value} measures confidence in a class, so it is not for {kind}. "
                    "Leave it out."
                )

    def given_lambdas(self, count: int) -> np.ndarray | None:
        """Returns λ as [student, teacher] with rows that sum to 1, or None if it is not numbers."""
        if self.lambdas in [(word,) for word in self.lambda_words] or not (
            self.lambdas or self.lambda_words
        ):
            return None
        words = f", or one of {', '.join(self.lambda_words)}" if self.lambda_words else ""
        lengths = f"{count} numbers (one per prototype) or {count**2} (a row per student){words}"
        rows = count if len(self.lambdas) == count**2 else 1
        return np.broadcast_to(parse_lambdas(self.lambdas, (rows, count), lengths), (count, count))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherOptions(DistillationOptions):
    """Options of the methods whose students learn from a softened mix of teachers."""

    teachers: Literal["mean", "confidence", "aekd", "amtml"] = option(
        "mean", "How client models are weighted as teachers."
    )
    temperature: float = option(3.0, "Softmax temperature of teachers and students.", least=0.01)
