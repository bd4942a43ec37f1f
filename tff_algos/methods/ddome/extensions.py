"""The options for what DDOME's authors leave as future work, and which of them go together."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from keras_models.architectures.names import check_name
from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from keras_models.experts.budgets import Budgets
from keras_models.predictors.routed import RoutedExperts
from tff_algos.options.rounds import AggregationOptions

_MAX_TRAINING_LOOPS = 40  # one is traced for each set of K architectures that a client may hold


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extensions(Options):
    expert_models: tuple[str, ...] = option((), "Models that the experts take in turn.")
    budgets: tuple[str, ...] = option(
        (),
        "The most bytes of models that a client is sent: in turn, or as ID=BYTES.",
    )
    groups: int | None = option(None, "Route to one of so many groups, then within it.", least=2)
    group_rounds: int = option(1, "Rounds that the groups run between exchanges.", least=1)
    cached_experts: int = option(0, "How many of its latest experts a client keeps.", least=0)
    cache_rounds: int = option(
        10, "A kept expert is downloaded again once more rounds than this have changed it.", least=0
    )
    new_experts: int = option(
        0, "With --init RUN: experts to add, for clients like none that its gate has seen.", least=0
    )

    @property
    def sparse_flag(self) -> str | None:
        """Names an option that needs the sparse round, in which only what is asked for moves."""
        names = ("expert_models", "groups", "cached_experts")
        return next((f"--{name}" for name in names if getattr(self, name)), None)

    def fewest_experts(self, kinds: int, top_k: int) -> int:
        """Returns the least M that has an expert for each of so many kinds of client."""
        groups = self.groups or 1
        return groups * max(math.ceil(max(kinds, len(self.expert_models)) / groups), top_k)


def check_extensions(options: Any, aggregation: AggregationOptions) -> None:
    """Raises for a combination that can't work, whatever M and K turn out to be."""
    for name in options.expert_models:
        check_name(name)
    Budgets(options.budgets)
    sparse, groups, mixed = options.sparse_flag, options.groups, options.expert_models
    refusals = {
        "--expert_models takes two models or more. For one, use --model.": len(mixed) == 1,
        "--budgets chooses among experts of several sizes. Pass --expert_models too.": (
            options.budgets and not mixed
        ),
        "--group_rounds is for --groups. Pass that too.": options.group_rounds > 1 and not groups,
        "--cache_rounds is for --cached_experts. Pass that too.": (
            options.cache_rounds != Extensions.cache_rounds and not options.cached_experts
        ),
        f"{sparse} can't go with privacy or --secure_sum: to hide what a client chose, those send "
        "it every expert. Leave one out.": sparse and aggregation.hides_clients,
        f"{sparse} can't go with --compress_bits: a compressed sum needs all M experts from every "
        "client. Leave one out.": sparse and aggregation.compress_bits,
        "Experts of different models have no layers to share. Leave out --expert_layers.": (
            mixed and options.expert_layers
        ),
        "--budgets can't go with --groups: a client's group may have no expert that fits. Leave "
        "one out.": options.budgets and groups,
        "--balance can't go with --groups: it needs every expert's probability, and a client has "
        "only its group's. Leave one out.": options.balance and groups,
        f"--aggregation {aggregation.aggregation} can't go with --groups: a client alone in its "
        "group could not be outvoted. Leave one out.": groups and aggregation.aggregation != "mean",
        "--new_experts can't go with --groups, since all groups have the same size.": (
            options.new_experts and groups
        ),
        "--new_experts can't go with --expert_layers: the new clients would change the layers "
        "that the others use.": options.new_experts and options.expert_layers,
        "--new_experts can't go with --budgets: a new client whose expert does not fit would "
        "train the others'.": options.new_experts and options.budgets,
    }
    _refuse_first(refusals)


def check_sizes(options: Extensions, experts: int, top_k: int, *, planned: bool = False) -> None:
    """Raises if the options don't suit M = `experts` and K = `top_k`. `planned` says that the run
    finds its own anchors."""
    models, groups = len(options.expert_models), options.groups or 1
    refusals = {
        f"{experts} experts can't take {models} models. Raise --experts.": experts < models,
        f"With --budgets each kind of client has an expert of every model, so --experts must be a "
        f"multiple of {models}.": planned and options.budgets and experts % models,
        f"{experts} experts can't make {groups} equal groups. Pass --experts "
        f"{options.fewest_experts(experts, top_k)}.": experts % groups,
        f"top_k (K = {top_k}) can't be above the {experts // groups} experts of a group. Lower "
        "--top_k or --groups.": top_k > experts // groups,
        f"A client uses {top_k} experts, and so can't keep fewer. Raise --cached_experts.": (
            0 < options.cached_experts < top_k
        ),
        f"{top_k} experts of {models} models combine in more than {_MAX_TRAINING_LOOPS} ways, each "
        "with a graph of its own. Lower --top_k, or name fewer --expert_models.": (
            math.comb(models + top_k - 1, top_k) > _MAX_TRAINING_LOOPS
        ),
    }
    _refuse_first(refusals)


def check_budgets(options: Extensions, predictor: RoutedExperts, ids: Mapping[int, str]) -> None:
    """Raises if a budget fits too few experts, or if no training client could train a model."""
    budgets, needs = (
        Budgets(options.budgets),
        dict(zip(options.expert_models, predictor.needs, strict=False)),
    )
    listed = ", ".join(f"{name} {need}" for name, need in needs.items())
    explained = f"With the common expert and the gate, they need these bytes: {listed}."
    if budgets.smallest < predictor.least_budget:
        raise InputError(
            f"Too few experts fit the budget {budgets.smallest}. {explained} Raise it, or choose a "
            "smaller --common_expert."
        )
    largest = max(budgets.of(*client) for client in ids.items())
    if unused := [name for name, need in needs.items() if need > largest]:
        raise InputError(
            f"No training client's budget fits {unused[0]}. {explained} Raise --budgets, or leave "
            "that model out."
        )


def _refuse_first(refusals: dict[str, Any]) -> None:
    for message, applies in refusals.items():
        if applies:
            raise InputError(message)
