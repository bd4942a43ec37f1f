"""Options of a round that all methods share: how clients fail, and how updates are combined.
Imports no TensorFlow."""

import dataclasses
from typing import Literal

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class FaultOptions(Options):
    client_dropout: float | None = option(
        None, "Simulates drop-out: the chance that a client never answers.", least=0, below=1
    )
    stragglers: float | None = option(
        None, "The chance that a client answers after only a part of its work.", least=0, below=1
    )
    corrupt_clients: float | None = option(
        None, "The share of clients that always send a flipped, scaled update.", least=0, below=1
    )
    corrupt_scale: float | None = option(None, "That scale. By default 10.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corrupt_scale is not None and self.corrupt_clients is None:
            raise InputError("corrupt_scale is for --corrupt_clients. Pass that, or leave it out.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AggregationOptions(Options):
    aggregation: Literal["mean", "trimmed_mean", "median"] = option(
        "mean", "Of the updates. The last two withstand corrupted ones."
    )
    trimmed_share: float | None = option(
        None, "What trimmed_mean drops at each end. By default 0.25.", least=0, below=0.5
    )
    update_clip: float | None = option(
        None, "The longest update (L2) that counts. By default none, or 0.5 if private.", least=1e-9
    )
    epsilon: float | None = option(
        None, "Trains with differential privacy for each client, within this ε.", least=0.05
    )
    noise_multiplier: float | None = option(
        None, "Likewise, with noise of this many times --update_clip.", least=0.1, below=1e6
    )
    delta: float | None = option(
        None, "δ. By default 1e-5, or 0.1 / clients if that is less.", least=1e-30, below=1
    )
    secure_sum: bool = option(False, "Sum as a secure protocol would. It is not encrypted here.")
    compress_bits: int | None = option(
        None, "Round each uploaded kernel at random to this many bits a number.", least=1, below=17
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trimmed_share is not None and self.aggregation != "trimmed_mean":
            raise InputError("trimmed_share is for --aggregation trimmed_mean. Pass that too.")
        if self.delta is not None and not self.private:
            raise InputError("delta is for a private run. Pass --epsilon or --noise_multiplier.")
        asked = self.asked()
        for (first, second), reason in _CLASHES.items():
            if first in asked and second in asked:
                raise InputError(
                    f"{asked[first]} and {asked[second]} don't go together: {reason}. "
                    "Leave one out."
                )

    @property
    def private(self) -> bool:
        return self.epsilon is not None or self.noise_multiplier is not None

    def asked(self) -> dict[str, str]:
        """What differs from a plain mean, each with the flag that asked for it."""
        flags = {
            "privacy": self.private and ("--epsilon" if self.epsilon else "--noise_multiplier"),
            "robust": self.aggregation != "mean" and f"--aggregation {self.aggregation}",
            "secure": self.secure_sum and "--secure_sum",
            "compress": self.compress_bits and "--compress_bits",
            "clip": self.update_clip and "--update_clip",
        }
        return {what: flag for what, flag in flags.items() if flag}


_CLASHES = {
    ("privacy", "robust"): "ε holds for a sum of clipped updates, which that rule is not",
    ("privacy", "compress"): "rounding can lengthen an update past the clip that ε rests on",
    ("secure", "robust"): "that rule must see each update, and a secure sum hides them",
    ("secure", "compress"): "each client rounds on its own scale, so the codes can't be summed",
    ("compress", "robust"): "compression is a part of the sum that the rule replaces",
}
