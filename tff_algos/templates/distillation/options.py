import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillationOptions(Options):
    lambda_words: ClassVar[tuple[str, ...]] = ()  # what `lambdas` may be instead of numbers

    lambdas: tuple[str, ...] = option(
        (),
        "Prototypes' weights: one a teacher, or a row a student. By default clients weigh alike.",
    )
    distill_epochs: int = option(
        6, "Passes over the public data. 0 is FedAvg per prototype.", least=0
    )
    distill_learning_rate: float = option(0.003, "Rate of distillation's Adam.", least=0)
    distill_batch_size: int = option(128, "Public examples in a step.", least=1)

    def given_lambdas(self, count: int) -> np.ndarray | None:
        """[student, teacher], each row summing to 1, or None if no numbers were given."""
        if self.lambdas in [(word,) for word in self.lambda_words] or not (
            self.lambdas or self.lambda_words
        ):
            return None
        words = f", or one of {', '.join(self.lambda_words)}" if self.lambda_words else ""
        lengths = f"{count} numbers (one a prototype) or {count**2} (a row a student){words}"
        rows = count if len(self.lambdas) == count**2 else 1
        return np.broadcast_to(convex(self.lambdas, (rows, count), lengths), (count, count))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherOptions(DistillationOptions):
    """For the methods that learn from a softened mix of teachers."""

    teachers: Literal["mean", "confidence", "aekd", "amtml"] = option(
        "mean", "How client models are weighted as teachers."
    )
    temperature: float = option(3.0, "Softens teachers and students.", least=0.01)


def convex(lambdas: Sequence[str], shape: tuple[int, ...], expected: str) -> np.ndarray:
    """`lambdas` as float32 of `shape`, normalised along the last axis."""
    try:
        values = np.array([float(one) for one in lambdas]).reshape(shape)
    except ValueError:
        raise InputError(f"lambdas must be {expected}, not {','.join(lambdas)!r}.") from None
    totals = values.sum(axis=-1, keepdims=True)
    if not (np.isfinite(values).all() and (values >= 0).all() and (totals > 0).all()):
        raise InputError(f"lambdas can't be negative or all zero, as in {','.join(lambdas)!r}.")
    return (values / totals).astype(np.float32)
