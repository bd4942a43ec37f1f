import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from keras_models.architectures.names import AS_IS, Name
from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from tff_algos.methods.ddome.extensions import Extensions

AUTO, CLUSTER, DATASET = ("auto",), ("cluster",), ("dataset",)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DdomeOptions(Options):
    experts: int | None = option(None, "M. By default the run finds it.", least=1)
    top_k: int | None = option(
        None, "K. By default 1, or 2 if M > 2 and the anchors each lack some labels.", least=1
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
    commitment: float | None = option(
        None,
        "Weight of the gate's loss towards a client's experts. By default 1 with auto.",
        least=0,
    )
    balance: float = option(0.0, "Weight of a loss against the experts in most demand.", least=0)
    order: Literal["joint", "experts_first", "gate_first"] = option(
        "joint", "Train gate and experts together, or one and then the other."
    )
    switch_round: int = option(100, "For those: the rounds before the other's turn.", least=0)
    anchor_share: float = option(0.5, "The anchors' share of a cohort.", least=0, below=1)
    anchor_rounds: int = option(
        10, "First rounds in which only anchors train a random gate.", least=0
    )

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
class DdomeRunOptions(Extensions, DdomeOptions):
    """Those that a script decides by what it passes to `build_ddome`."""

    anchors: tuple[str, ...] = option(
        (),
        "Clients by name, one for each expert; a+b ties two to one. Or: auto, cluster or dataset.",
    )
    anchor_share: float | None = option(  # type: ignore[assignment]
        None,
        "The anchors' share of a cohort. By default 0.5, or left to chance with auto.",
        least=0,
        below=1,
    )
    gate_learning_rate: float | None = option(  # type: ignore[assignment]
        None, "Rate of the gate's SGD. By default 0.05, or 0.001 if it starts fitted.", least=0
    )
    anchors_per_expert: int = option(6, "The most anchors that a cluster gets.", least=1)
    logit_adjustment: bool | None = option(
        None, "Keep each client's label mix out of the experts. By default with auto."
    )
    trial_rounds: int = option(
        30, "With auto: rounds in which routing is tried against one model. 0 skips it.", least=0
    )
    common_rounds: int = option(
        30, "Rounds of FedAvg for the common expert, if the server has no rows.", least=0
    )
    server_learning_rate: float | None = option(
        None, "Multiplies the mean updates. By default 1, or 0.3 with cluster.", least=0
    )
    common_expert: str | None = option(
        None, "A built-in model to pretrain, or any other to use as it is. By default --model."
    )
    expert_start: Literal["warm", "random"] = option("warm", "warm is the pretrained --model.")

    def planned(self, plan: Mapping[str, Any], *, adapt: bool) -> "DdomeOptions":
        """Fills in the defaults of `--anchors auto`, once the plan says how many experts there
        are. A lone expert is trained exactly as FedAvg trains its model."""
        if (experts := plan["experts"]) == 1:
            # A trial's control is adjusted as the experts are, so that only routing differs.
            adjusted = (
                plan.get("control", False)
                if self.logit_adjustment is None
                else self.logit_adjustment
            )
            lone = DdomeRunOptions(
                anchor_share=0,
                gate_learning_rate=0,
                server_learning_rate=1.0,
                logit_adjustment=adjusted,
                cached_experts=self.cached_experts,
                cache_rounds=self.cache_rounds,
            )
            return lone.resolved(adapt=adapt, experts=1)
        options = self.filled(
            commitment=1.0,
            logit_adjustment=True,
            server_learning_rate=1.0,
            gate_learning_rate=0.001 if "discriminant" in plan else DdomeOptions.gate_learning_rate,
        )
        top_k, width = min(self.top_k or 1, experts), plan.get("gate_width", self.gate_width)
        options = dataclasses.replace(options, experts=experts, top_k=top_k, gate_width=width)
        return options.resolved(adapt=adapt)

    def expert_names(self, model: str) -> tuple[str, ...]:
        """Returns the models that the experts take in turn, given `--model`."""
        return self.expert_models or (model,)

    def common_name(self, model: str) -> str:
        if self.common_expert and Name.parse(self.common_expert).kind != "built_in":
            return AS_IS + self.common_expert
        return self.common_expert or model

    def filled(self, **defaults: float) -> Self:
        """Returns these options with `defaults` for those that are None."""
        missing: Any = {name: own for name, own in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)
