import dataclasses
from typing import Literal

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from pipelines.data.options import LabelledFileOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    methods: tuple[str, ...] = option(
        (),
        "With commas between. ddome+adapt+top_k=1 is a variant, and NAME: before it names it. By "
        "default those that suit the data.",
    )
    use: Literal["new_clients", "trained_clients"] | None = option(
        None, "Whom the model is for. By default new clients, if the dataset has unseen ones."
    )
    seeds: int | None = option(
        None,
        "By default 3, up to 10 without --methods, or 1 with --vary client.",
        least=1,
        below=1001,
    )
    vary: Literal["training", "partition", "client"] | None = option(
        None,
        "partition, the default, deals the input out anew for each seed; training keeps one split; "
        "client leaves each out in turn.",
    )
    budget: int | None = option(
        None,
        "The most settings of --over that a method tries, or else the learning rates.",
        least=1,
        below=1001,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class JoinOptions(LabelledFileOptions):
    model: str | None = option(None, "Which of the run's private models. By default its last.")
    epochs: int = option(30, "Passes over the file.", least=1)
    client: str | None = option(None, "Its name in the export. By default the file's.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeOptions(Options):
    rule: Literal["sum", "ties", "dare", "adamerging"] = option(
        "sum", "How task vectors are merged."
    )
    lambdas: tuple[str, ...] = option((), "A weight for each tuned model, with commas between.")
    scale: float = option(1.0, "Multiplies the merged task vector.", least=0)
    trim_rate: float | None = option(
        None, "Share of smallest entries to zero; 0.8 for ties.", least=0, below=1
    )
    drop_rate: float | None = option(
        None, "Chance to drop an entry; 0.5 for dare.", least=0, below=1
    )
    data: str | None = option(
        None, "For adamerging: an .npz with unlabelled rows, as the model takes them."
    )
    per_layer: bool = option(False, "For adamerging: learn a weight for each layer of each model.")
    seed: int = option(0, "Decides what dare drops, and adamerging's batches.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rule == "adamerging" and (not self.data or self.lambdas):
            raise InputError(
                "adamerging learns the weights from rows. Pass --data, and no --lambdas."
            )
        if self.rule != "adamerging" and (self.data or self.per_layer):
            raise InputError(
                "--data and --per_layer are for --rule adamerging. Pass it, or leave them out."
            )
