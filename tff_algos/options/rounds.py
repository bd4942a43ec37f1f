"""The options of a round for all methods: how clients fail, and how updates are combined."""

import dataclasses
import enum
from typing import Literal

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class FaultOptions(Options):
    client_dropout: float | None = option(
        None,
        "Simulates drop-out: the chance that a client does not answer in a round.",
        least=0,
        below=1,
    )
    stragglers: float | None = option(
        None,
        "Simulates slow clients: the chance that one does only part of its training.",
        least=0,
        below=1,
    )
    corrupt_clients: float | None = option(
        None,
        "Simulates attackers: the share of clients that negate and scale every update.",
        least=0,
        below=1,
    )
    corrupt_scale: float | None = option(
        None, "Factor by which a corrupt client scales its update. By default 10.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corrupt_scale is not None and self.corrupt_clients is None:
            raise InputError("corrupt_scale is for --corrupt_clients. Pass that, or leave it out.")


class Feature(enum.Enum):
    """A way in which aggregation may differ from the plain mean."""

    PRIVACY = enum.auto()  # for each client. A person's privacy changes training instead
    ROBUST_RULE = enum.auto()
    SECURE_SUM = enum.auto()
    COMPRESSION = enum.auto()
    CLIPPING = enum.auto()


ALL_FEATURES = frozenset(Feature)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AggregationOptions(Options):
    aggregation: Literal["mean", "trimmed_mean", "median"] = option(
        "mean", "How updates are combined. trimmed_mean and median withstand corrupt ones."
    )
    trimmed_share: float | None = option(
        None,
        "Share of values that trimmed_mean drops at each end. By default 0.25.",
        least=0,
        below=0.5,
    )
    update_clip: float | None = option(
        None,
        "Clips each update to this L2 norm. By default off, or 0.5 if ε protects clients.",
        least=1e-9,
    )
    epsilon: float | None = option(
        None, "Trains with differential privacy, within this ε.", least=0.05
    )
    privacy_unit: Literal["client", "person"] = option(
        "client",
        "Whom ε protects. For a whole client, the server adds the noise. For a person, each client "
        "adds its own, in every step of training.",
    )
    noise_multiplier: float | None = option(
        None,
        "Trains privately, with noise of this many times the clip. That is --update_clip for "
        "clients, and --gradient_clip for people.",
        least=0.1,
        below=1e6,
    )
    sampling_rate: float | None = option(
        None,
        "With --privacy_unit person, the chance that a person is in a step's batch. It replaces "
        "--batch_size, and is 0.25 by default. A whole epoch has 1 / sampling_rate steps.",
        least=1e-6,
    )
    delta: float | None = option(
        None,
        "δ of a private run. By default 1e-5, or less if ε protects over 10,000 clients or people.",
        least=1e-30,
        below=1,
    )
    secure_sum: bool = option(
        False,
        "Let the server see only the sum of the updates. A simulation does the same "
        "arithmetic, but masks nothing.",
    )
    compress_bits: int | None = option(
        None,
        "Quantise each uploaded kernel to this many bits, with stochastic rounding.",
        least=1,
        below=17,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trimmed_share is not None and self.aggregation != "trimmed_mean":
            raise InputError("trimmed_share is for --aggregation trimmed_mean. Pass that too.")
        if self.delta is not None and not self.private:
            raise InputError("delta is for a private run. Pass --epsilon or --noise_multiplier.")
        if self.privacy_unit == "person" and not self.private:
            raise InputError("privacy_unit says whom ε protects. Pass --epsilon too.")
        if self.sampling_rate is not None and not self.protects_people:
            raise InputError("sampling_rate is for --privacy_unit person. Pass that too.")
        if (self.sampling_rate or 0) > 1:
            raise InputError(f"sampling_rate is a chance, up to 1, not {self.sampling_rate}.")
        asked = self.requested_features()
        for first, second, reason in _CLASHES:
            if first in asked and second in asked:
                raise InputError(
                    f"{asked[first]} and {asked[second]} don't go together: {reason}. "
                    "Leave one out."
                )

    @property
    def private(self) -> bool:
        return self.epsilon is not None or self.noise_multiplier is not None

    @property
    def protects_clients(self) -> bool:
        """Whether the server adds noise to the sum of the clients' clipped updates."""
        return self.private and self.privacy_unit == "client"

    @property
    def protects_people(self) -> bool:
        """Whether each client adds noise to the sum of its people's clipped gradients."""
        return self.private and self.privacy_unit == "person"

    @property
    def hides_clients(self) -> bool:
        """Whether the server may see only sums over clients."""
        return self.private or self.secure_sum

    def requested_features(self) -> dict[Feature, str]:
        """Maps each feature that these options turn on to the flag that does so."""
        flags = {
            Feature.PRIVACY: self.protects_clients
            and ("--epsilon" if self.epsilon else "--noise_multiplier"),
            Feature.ROBUST_RULE: self.aggregation != "mean" and f"--aggregation {self.aggregation}",
            Feature.SECURE_SUM: self.secure_sum and "--secure_sum",
            Feature.COMPRESSION: self.compress_bits and "--compress_bits",
            Feature.CLIPPING: self.update_clip and "--update_clip",
        }
        return {feature: flag for feature, flag in flags.items() if flag}


# Pairs of features that can't be combined, with the reason.
_CLASHES = (
    (Feature.PRIVACY, Feature.ROBUST_RULE, "ε holds only for a sum of clipped updates"),
    (Feature.PRIVACY, Feature.COMPRESSION, "rounding can lengthen an update past the clip"),
    (Feature.SECURE_SUM, Feature.ROBUST_RULE, "that rule must see each update"),
    (Feature.SECURE_SUM, Feature.COMPRESSION, "each client rounds to a scale of its own"),
    (Feature.COMPRESSION, Feature.ROBUST_RULE, "only the mean can take compressed updates"),
)
