import dataclasses
from typing import ClassVar, Literal

from keras_models.base.errors import InputError
from keras_models.base.options import option
from tff_algos.templates.distillation.options import TeacherOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class TakflOptions(TeacherOptions):
    lambda_words: ClassVar[tuple[str, ...]] = ("search", "adamerging", "adamerging_layers")

    lambdas: tuple[str, ...] = option(
        ("search",),
        "search, adamerging, adamerging_layers, or numbers: one per teacher, or a row per student.",
    )
    self_weight: float = option(
        0.1, "γ, the weight of the loss that keeps a student near its own predictions.", least=0
    )
    self_temperature: float = option(
        20.0, "Softmax temperature of the loss that self_weight weighs.", least=0.01
    )
    rule: Literal["sum", "ties", "dare"] = option("sum", "How task vectors are merged.")
    trim_rate: float | None = option(
        None, "Share of smallest entries to zero; 0.8 for ties.", least=0, below=1
    )
    drop_rate: float | None = option(
        None, "Chance to drop an entry; 0.5 for dare.", least=0, below=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lambdas == ("adamerging_layers",) and self.rule == "ties":
            raise InputError(
                "rule=ties can't weigh layers separately. Set lambdas=adamerging, or another rule."
            )
