"""The options of `compare`, `join`, `merge`, `export`, `provision` and `site`."""

import dataclasses
from typing import Literal

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from pipelines.data.options import LabelledFileOptions

FILE_OPTIONS = ("public_data", "server_data", "init")  # `train`'s options that name files


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    methods: tuple[str, ...] = option(
        (),
        "The methods to compare, as a,b,c. Add options to one as in ddome+adapt+top_k=1, and name "
        "it as in NAME:ddome+adapt. By default, those that suit the data.",
    )
    use: Literal["new_clients", "trained_clients"] | None = option(
        None, "Who will use the model. By default new clients, if the dataset has unseen ones."
    )
    seeds: int | None = option(
        None,
        "How many seeds to run. By default 3, up to 10 without --methods, or 1 with --vary client.",
        least=1,
        below=1001,
    )
    vary: Literal["training", "partition", "client"] | None = option(
        None,
        "What differs between repeats. partition (the default) splits the input again for each "
        "seed, training keeps one split, and client holds out each client in turn.",
    )
    budget: int | None = option(
        None,
        "The most settings that each method may try: those of --over, or else learning rates.",
        least=1,
        below=1001,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class JoinOptions(LabelledFileOptions):
    model: str | None = option(None, "One of the run's private models. By default the last.")
    epochs: int = option(30, "How many passes to make over the file.", least=1)
    client: str | None = option(None, "The client's id in the export. By default the file name.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeOptions(Options):
    rule: Literal["sum", "ties", "dare", "adamerging"] = option(
        "sum", "How to merge the task vectors (tuned minus base)."
    )
    lambdas: tuple[str, ...] = option((), "A weight for each tuned model, with commas between.")
    scale: float = option(1.0, "Multiplies the merged task vector.", least=0)
    trim_rate: float | None = option(
        None, "Share of the smallest entries to set to zero. For ties, 0.8.", least=0, below=1
    )
    drop_rate: float | None = option(
        None, "Probability of dropping an entry. For dare, 0.5.", least=0, below=1
    )
    data: str | None = option(
        None, "For adamerging: an .npz with unlabelled rows, as the model takes them."
    )
    per_layer: bool = option(False, "For adamerging: learn a weight for each layer of each model.")
    seed: int = option(0, "The seed for dare's drops and adamerging's batches.", least=0)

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    prototype: str | None = option(None, "The prototype to export. Default: the largest.")
    client: str | None = option(None, "The client whose personal model to export.")
    best: bool = option(False, "Export the round with the best validation score, not the last.")
    calibrate: bool = option(False, "Scale the logits by a temperature fitted on validation data.")
    threshold: str | None = option(
        None,
        "For two classes: the probability from which the positive class is predicted, or a rule "
        "that chooses it on validation data, such as balanced_accuracy or recall=0.9.",
    )
    positive_class: str | None = option(
        None, "The class that --threshold is about. By default the rarer one, or yes or 1."
    )
    slim: str | None = option(
        None,
        "A file of one device's unlabelled rows. The export keeps only the experts and label mix "
        "that suit them, and includes a TFLite model.",
    )
    # A float, since whole-number options end at 2 GB.
    budget: float | None = option(
        None, "With --slim: the most bytes of models that the device may be sent.", least=0
    )

    def __post_init__(self) -> None:
        if isinstance(self.threshold, int | float):
            object.__setattr__(self, "threshold", str(self.threshold))
        if isinstance(self.positive_class, int):
            object.__setattr__(self, "positive_class", str(self.positive_class))
        super().__post_init__()
        if self.positive_class is not None and self.threshold is None:
            raise InputError(
                "--positive_class says which class --threshold is about. Pass that too."
            )
        if self.budget is not None and not self.slim:
            raise InputError("--budget is one device's, and so needs --slim ROWS. Pass that too.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProvisionOptions(Options):
    sites: tuple[str, ...] = option((), "The sites' names, separated by commas.")
    host: str = option(
        "localhost",
        "The host name or address that sites dial. With localhost, no other machine can.",
    )
    port: int = option(8002, "The one port that the coordinator listens on.", least=1, below=65536)
    add: tuple[str, ...] = option(
        (), "Sites that join the federation in --out, or come back to it."
    )
    renew: tuple[str, ...] = option(
        (), "Sites that get a new certificate, or `coordinator`. The others go on as they are."
    )
    authority: str | None = option(
        None, "The folder of the signing key, which belongs to no kit. By default OUT/authority."
    )
    new_authority: bool = option(
        False, "With --add or --renew: make a new signing key, since the old one is lost."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.new_authority and not (self.add or self.renew):
            raise InputError("--new_authority is for --add or --renew. Pass one, or leave it out.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SitePolicy(Options):
    """What a site's operator allows."""

    methods: tuple[str, ...] = option((), "Refuse every method but these. By default all may run.")
    max_epsilon: float | None = option(
        None,
        "The most ε that all runs together may spend on this site's rows. Nothing without noise "
        "leaves the site.",
        least=0.05,
    )
    max_delta: float = option(
        1e-5,
        "The δ at which --max_epsilon judges all runs together. Keep it well below 1 / people.",
        least=1e-30,
        below=1e-3,
    )
    require_own_noise: bool = option(
        False,
        "Refuse a run unless this site adds the privacy noise itself, as it does under "
        "--privacy_unit person.",
    )
    require_secure_sum: bool = option(
        False, "Send updates, scores and statistics only in sums with other sites."
    )
    audit_megabytes: float = option(
        1024.0,
        "The most space for the log of messages. It drops the oldest contents, and keeps their "
        "hashes.",
        least=0.1,
    )
    trust: tuple[str, ...] = option(
        (), "Custom models and losses to allow, spelt as they are passed to `train`."
    )
