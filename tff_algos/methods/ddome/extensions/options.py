"""The extensions' options, and which of them go together."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from keras_models.architectures.names import check_name
from keras_models.base.errors import InputError
from keras_models.base.options import option
from keras_models.experts.budgets import Budgets
from keras_models.predictors.routed import RoutedExperts
from tff_algos.methods.ddome.options import AUTO, DdomeRunOptions
from tff_algos.options.rounds import AggregationOptions

_MAX_TRAINING_LOOPS = 40  # one is traced for each set of K architectures that a client may hold


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExtendedOptions(DdomeRunOptions):
    expert_models: tuple[str, ...] = option(
        (), "Several models for the experts, which take them in turn, instead of --model."
    )
    budgets: tuple[str, ...] = option(
        (),
        "The most bytes of models that a client may be sent. Clients take plain numbers in turn, "
        "and ID=BYTES sets one client's.",
    )
    groups: int | None = option(
        None, "Route in two steps: to one of this many groups of experts, then within it.", least=2
    )
    group_rounds: int = option(
        1, "With --groups, the rounds between two exchanges of the layers they share.", least=1
    )
    cached_experts: int = option(0, "How many of its latest experts a client keeps.", least=0)
    cache_rounds: int = option(
        10, "A kept expert is downloaded again once more rounds than this have changed it.", least=0
    )
    new_experts: int = option(
        0, "With --init RUN, the experts to add for clients unlike those of that run.", least=0
    )

    @property
    def sparse_flag(self) -> str | None:
        """The first flag that needs the sparse round, which moves only what clients ask for."""
        names = ("expert_models", "groups", "cached_experts")
        return next((f"--{name}" for name in names if getattr(self, name)), None)

    @property
    def needs_several_experts(self) -> bool:
        return bool(self.expert_models or self.groups)

    def expert_names(self, model: str) -> tuple[str, ...]:
        return self.expert_models or (model,)

    def _like_fedavg(self, **kept: Any) -> Self:
        cache = {"cached_experts": self.cached_experts, "cache_rounds": self.cache_rounds}
        return super()._like_fedavg(**kept, **cache)

    def fewest_experts(self, kinds: int) -> int:
        """Returns the smallest M that suits these options and has an expert for each kind."""
        groups, needed = self.groups or 1, max(kinds, len(self.expert_models))
        return groups * max(math.ceil(needed / groups), self.top_k or 1)

    def check_combination(self, aggregation: AggregationOptions, hides_clients: bool) -> None:
        """Refuses a combination that can't work, whatever M and K turn out to be."""
        for name in self.expert_models:
            check_name(name)
        Budgets(self.budgets)
        sparse, groups, mixed = self.sparse_flag, self.groups, self.expert_models
        rule = aggregation.aggregation
        refusals = {
            "--expert_models takes two models or more. For one, use --model.": len(mixed) == 1,
            "--budgets chooses among experts of several sizes. Pass --expert_models too.": (
                self.budgets and not mixed
            ),
            "--group_rounds is for --groups. Pass that too.": self.group_rounds > 1 and not groups,
            "--cache_rounds is for --cached_experts. Pass that too.": (
                self.cache_rounds != ExtendedOptions.cache_rounds and not self.cached_experts
            ),
            f"{sparse} can't go with privacy or secure sums: to hide what a client chose, those "
            "send it every expert. Leave one out.": sparse and hides_clients,
            f"{sparse} can't go with --compress_bits: a compressed sum needs all M experts from "
            "every client. Leave one out.": sparse and aggregation.compress_bits,
            "Experts of different models have no layers to share. Leave out --expert_layers.": (
                mixed and self.expert_layers
            ),
            "--budgets can't go with --groups: a client's group may have no expert that fits. "
            "Leave one out.": self.budgets and groups,
            "--balance can't go with --groups: it needs every expert's probability, and a client "
            "has only its group's. Leave one out.": self.balance and groups,
            f"--aggregation {rule} can't go with --groups: a client alone in its group could not "
            "be outvoted. Leave one out.": groups and rule != "mean",
            "--new_experts can't go with --groups, since all groups have the same size.": (
                self.new_experts and groups
            ),
            "--new_experts can't go with --expert_layers: the new clients would change the layers "
            "that the others use.": self.new_experts and self.expert_layers,
            "--new_experts can't go with --budgets: a new client whose expert does not fit would "
            "train the other experts.": self.new_experts and self.budgets,
        }
        _refuse_first(refusals)

    def check_sizes(self) -> None:
        """Refuses options that don't suit M and K, if M is known yet."""
        if not (experts := self.experts):
            return
        top_k, models, groups = self.top_k or 1, len(self.expert_models), self.groups or 1
        refusals = {
            f"{experts} experts can't take {models} models. Raise --experts.": experts < models,
            "With --budgets each kind of client has an expert of every model, so --experts must be "
            f"a multiple of {models}.": self.anchors == AUTO and self.budgets and experts % models,
            f"{experts} experts can't make {groups} equal groups. Pass --experts "
            f"{self.fewest_experts(experts)}.": experts % groups,
            f"top_k (K = {top_k}) can't be above the {experts // groups} experts of a group. Lower "
            "--top_k or --groups.": top_k > experts // groups,
            f"A client uses {top_k} experts, and so can't keep fewer. Raise --cached_experts.": (
                0 < self.cached_experts < top_k
            ),
            f"{top_k} experts of {models} models combine in more than {_MAX_TRAINING_LOOPS} ways, "
            "each with a graph of its own. Lower --top_k, or name fewer --expert_models.": (
                math.comb(models + top_k - 1, top_k) > _MAX_TRAINING_LOOPS
            ),
        }
        _refuse_first(refusals)

    def check_budgets(self, predictor: RoutedExperts, ids: Mapping[int, str]) -> None:
        """Refuses a budget that too few experts fit, and a model that fits no training client."""
        budgets = Budgets(self.budgets)
        needs = dict(zip(self.expert_models, predictor.needs, strict=False))
        listed = ", ".join(f"{name} {need}" for name, need in needs.items())
        explained = f"With the common expert and the gate, they need these bytes: {listed}."
        if budgets.smallest < predictor.least_budget:
            raise InputError(
                f"Too few experts fit the budget {budgets.smallest}. {explained} Raise it, or "
                "choose a smaller --common_expert."
            )
        largest = max(budgets.of(*client) for client in ids.items())
        if unused := [name for name, need in needs.items() if need > largest]:
            raise InputError(
                f"No training client's budget fits {unused[0]}. {explained} Raise --budgets, or "
                "leave that model out."
            )


def _refuse_first(refusals: dict[str, Any]) -> None:
    for message, applies in refusals.items():
        if applies:
            raise InputError(message)
