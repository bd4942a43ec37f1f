"""DDOME's options, for scripts and for `train`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from keras_models.architectures.names import AS_IS, Name
from keras_models.base.errors import InputError
from keras_models.base.options import Options, option

AUTO, CLUSTER, DATASET = ("auto",), ("cluster",), ("dataset",)  # the values of `anchors`


@dataclasses.dataclass(frozen=True, kw_only=True)
class DdomeOptions(Options):
    """The options of a DDOME round."""

    experts: int | None = option(
        None, "The number of experts, M. By default the run chooses it. 1 routes nothing.", least=1
    )
    top_k: int | None = option(
        None,
        "The number of experts that a client is sent, K. By default 1, or 2 if M > 2 and each "
        "anchor lacks some labels.",
        least=1,
    )
    mix: bool | None = option(
        None,
        "Predict each row with all K experts, not only its best one. On by default with "
        "--logit_adjustment, or if K = M.",
    )
    selection: Literal["top", "cover"] = option(
        "top",
        "How a client picks its K experts: top takes the most probable ones, and cover those that "
        "together suit its rows best.",
    )
    expert_layers: int | None = option(
        None, "Experts differ only in their last N layers, and share the rest.", least=1
    )
    gate_width: int = option(64, "The number of hidden units in the gate.", least=1, below=8193)
    gate_learning_rate: float = option(
        0.05, "The gate's SGD learning rate. 0 leaves the gate random.", least=0
    )
    gate_decay: float = option(
        0.0,
        "The fraction by which the gate's learning rate falls every --gate_decay_every rounds.",
        least=0,
        below=1,
    )
    gate_decay_every: int = option(1, "The rounds between two steps of --gate_decay.", least=1)
    commitment: float | None = option(
        None,
        "The weight of a loss that draws the gate towards the experts that a client holds. By "
        "default 1 with --anchors auto, and otherwise 0.",
        least=0,
    )
    balance: float = option(
        0.0, "The weight of a loss that steers the gate away from the busiest experts.", least=0
    )
    order: Literal["joint", "experts_first", "gate_first"] = option(
        "joint", "Whether the gate and the experts train together, or one after the other."
    )
    switch_round: int = option(
        100, "With --order, the round at which training switches between gate and experts.", least=0
    )
    anchor_share: float = option(0.5, "The anchors' share of a cohort.", least=0, below=1)
    anchor_rounds: int = option(
        10, "If the gate starts random, only anchors train in this many first rounds.", least=0
    )

    def resolved(self, *, adjusts: bool, experts: int = 5, top_k: int = 2) -> Self:
        """Returns these options with M, K and `mix` filled in. `adjusts` says that the user asked
        for logit adjustment, and the other arguments are the defaults."""
        experts = self.experts or experts
        top_k = self.top_k or (top_k if experts > top_k else 1)
        if top_k > experts:
            raise InputError(
                f"top_k (K = {top_k}) can't be above experts (M = {experts}). "
                "Lower top_k or raise experts."
            )
        mix = adjusts or 1 < top_k == experts if self.mix is None else self.mix
        return dataclasses.replace(self, experts=experts, top_k=top_k, mix=mix)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DdomeRunOptions(DdomeOptions):
    """Adds the options for `train` only. Scripts pass their models and anchors directly."""

    anchors: tuple[str, ...] = option(
        (),
        "How anchors are chosen: auto, cluster or dataset. Or the clients' names, with an entry "
        "for each expert, in which a+b ties two clients to one expert.",
    )
    anchor_share: float | None = option(  # type: ignore[assignment]
        None,
        "The anchors' share of a cohort. By default 0.5, but with --anchors auto they are sampled "
        "like other clients.",
        least=0,
        below=1,
    )
    gate_learning_rate: float | None = option(  # type: ignore[assignment]
        None,
        "The gate's SGD learning rate. By default 0.05, or 0.001 if the gate starts fitted.",
        least=0,
    )
    anchors_per_expert: int = option(6, "The most anchors that are taken from a cluster.", least=1)
    trial_rounds: int = option(
        30,
        "With --anchors auto, a trial trains one model for this many rounds, and goes on for half "
        "as many with routing and without. 0 skips the trial.",
        least=0,
    )
    common_rounds: int = option(
        30, "The rounds of FedAvg that train the common expert if the server has no rows.", least=0
    )
    server_learning_rate: float | None = option(
        None, "Multiplies the mean updates. By default 1, or 0.3 with --anchors cluster.", least=0
    )
    server_momentum: float = option(
        0.0, "The momentum with which the server applies the mean updates.", least=0, below=1
    )
    common_expert: str | None = option(
        None,
        "The model whose embeddings the gate reads. A built-in one is pretrained, and any other is "
        "used as it is. By default --model.",
    )
    expert_start: Literal["warm", "random"] = option(
        "warm", "Whether experts start as the pretrained --model (warm), or at random."
    )

    def planned(self, plan: Mapping[str, Any], *, adjusts: bool) -> Self:
        """Fills in the defaults of `--anchors auto`, if the plan has chosen the experts."""
        if "experts" not in plan:
            return self
        if (experts := plan["experts"]) == 1:
            return self._like_fedavg().resolved(adjusts=adjusts, experts=1)
        options = self.filled(
            commitment=1.0,
            server_learning_rate=1.0,
            gate_learning_rate=0.001 if "discriminant" in plan else DdomeOptions.gate_learning_rate,
        )
        top_k, width = min(self.top_k or 1, experts), plan.get("gate_width", self.gate_width)
        options = dataclasses.replace(options, experts=experts, top_k=top_k, gate_width=width)
        return options.resolved(adjusts=adjusts)

    def _like_fedavg(self, **kept: Any) -> Self:
        """Returns the options with which a lone expert trains exactly as FedAvg's model does, or
        as FedOpt's with a server rate or momentum."""
        kept |= {name: getattr(self, name) for name in ("server_learning_rate", "server_momentum")}
        options = type(self)(anchor_share=0, gate_learning_rate=0, **kept)
        return options.filled(server_learning_rate=1.0)

    def expert_names(self, model: str) -> tuple[str, ...]:
        """Returns the names of the models that the experts start from, given `--model`."""
        return (model,)

    def common_name(self, model: str) -> str:
        """Returns the name of the common expert's model, given `--model`."""
        if self.common_expert and Name.parse(self.common_expert).kind != "built_in":
            return AS_IS + self.common_expert
        return self.common_expert or model

    def filled(self, **defaults: Any) -> Self:
        """Returns these options with `defaults` in place of those that are None."""
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)


def adjusts_by_default(plan: Mapping[str, Any]) -> bool:
    """Says whether the plan's experts train with logit adjustment, unless the user has decided.

    A trial's control is adjusted as the experts are, so that only routing differs.
    """
    return plan.get("experts", 1) > 1 or "control" in plan
