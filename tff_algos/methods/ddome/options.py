import dataclasses
from typing import Literal

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class DdomeOptions(Options):
    experts: int | None = option(None, "M. By default one for each anchor, or else 5.", least=1)
    top_k: int | None = option(
        None, "K. By default 2, or 1 if M < 3 or if an expert's anchors hold every label.", least=1
    )
    mix: bool | None = option(
        None, "Predict with all K experts, not each row's best. By default with adapt, or if K = M."
    )
    selection: Literal["top", "cover"] = option(
        "top", "cover takes the K that together suit a client's rows best, not the K best alone."
    )
    expert_layers: int | None = option(
        None, "Experts differ only in their last N layers, and share the rest.", least=1
    )
    gate_width: int = option(64, "The gate's hidden units.", least=1, below=8193)
    gate_learning_rate: float = option(0.05, "Rate of the gate's SGD. 0 leaves it random.", least=0)
    gate_decay: float = option(0.0, "The share that this rate loses each time.", least=0, below=1)
    gate_decay_every: int = option(1, "Rounds between those losses.", least=1)
    balance: float = option(0.0, "Weight of a loss against the experts in most demand.", least=0)
    order: Literal["joint", "experts_first", "gate_first"] = option(
        "joint", "Train gate and experts together, or one and then the other."
    )
    switch_round: int = option(100, "For those: the rounds before the other's turn.", least=0)
    anchor_share: float = option(0.5, "The anchors' share of a cohort.", least=0, below=1)
    anchor_rounds: int = option(10, "First rounds in which only anchors train.", least=0)

    def resolved(self, *, adapt: bool, experts: int = 5, top_k: int = 2) -> "DdomeOptions":
        """With every default filled in."""
        experts = self.experts or experts
        top_k = self.top_k or (top_k if experts > top_k else 1)
        if top_k > experts:
            raise InputError(
                f"top_k (K = {top_k}) can't be above experts (M = {experts}). "
                "Lower top_k or raise experts."
            )
        mix = adapt or 1 < top_k == experts if self.mix is None else self.mix
        return dataclasses.replace(self, experts=experts, top_k=top_k, mix=mix)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DdomeRunOptions(DdomeOptions):
    """Those that a script decides by what it passes to `build_ddome`."""

    anchors: tuple[str, ...] = option(
        (), "Clients by name, one for each expert; a+b ties two to one. Or: dataset, or cluster."
    )
    anchors_per_expert: int = option(6, "With cluster: the most that an expert gets.", least=1)
    server_learning_rate: float | None = option(
        None, "Multiplies the mean updates. By default 1, or 0.3 with cluster.", least=0
    )
    common_expert: str | None = option(
        None, "A built-in model to pretrain, or any other to use as it is. By default --model."
    )
    expert_start: Literal["warm", "random"] = option("warm", "warm is the pretrained --model.")
