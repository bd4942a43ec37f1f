"""The `Method` behind `--method ddome`: DDOME with all its extensions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from keras_models.base.errors import InputError
from keras_models.experts.budgets import UNLIMITED, Budgets
from keras_models.experts.routing import CommonExpert, Mixture
from tff_algos import runtime
from tff_algos.core.types import Metrics, ServerState
from tff_algos.methods.ddome.extensions import continuing
from tff_algos.methods.ddome.extensions.groups import GroupedRound
from tff_algos.methods.ddome.extensions.options import ExtendedOptions
from tff_algos.methods.ddome.extensions.privacy import (
    private_plan,
    private_round,
    resolve_person_options,
    resolve_private_options,
)
from tff_algos.methods.ddome.extensions.sparse import SparseProcess, SparseRound, empty_cache
from tff_algos.methods.ddome.method import Ddome
from tff_algos.methods.ddome.options import AUTO
from tff_algos.methods.ddome.planning import Planner, fit_discriminant, mean_embeddings
from tff_algos.methods.ddome.process import DdomeProcess
from tff_algos.methods.ddome.round import DdomeRound
from tff_algos.methods.ddome.survey import Kind, Moments, Survey, seen_alone
from tff_algos.options.rounds import ALL_FEATURES
from tff_algos.templates.method import Cohort, ModelDescription
from tff_algos.templates.setting import FederatedSetting, Plan, RunRequest, RunTrial, StoredRun

_LOGITS_PER_RANK = 2.0  # how much the first gate prefers an expert to the next smaller one
_K_MEANS_STEPS = 10


class ExtendedDdome(Ddome[ExtendedOptions]):
    options_class = ExtendedOptions
    features = ALL_FEATURES

    def __init__(self, setting: FederatedSetting, options: ExtendedOptions) -> None:
        if setting.plan.get("only_anchors"):  # a new expert's rounds change nothing else
            options = dataclasses.replace(options, gate_learning_rate=0, anchor_share=None)
        super().__init__(setting, options)
        self._budgets = Budgets(options.budgets)
        if options.budgets:
            options.check_budgets(self.process.predictor, setting.population.ids)

    @classmethod
    def resolve_options(cls, options: ExtendedOptions, request: RunRequest) -> ExtendedOptions:
        options.check_combination(request.aggregation, request.hides_clients)
        if options.cached_experts and request.population.has_clients_inside:
            raise InputError(
                "--cached_experts would tell the coordinator what single clients inside a site "
                "have kept. Leave it out."
            )
        if options.new_experts:  # the run that it continues decides the rest
            return options
        if request.aggregation.protects_people:
            options = resolve_person_options(options, request.population)
        elif request.aggregation.private:
            options = resolve_private_options(options, request.population)
        if options.needs_several_experts and options.anchor_share is None:
            options = dataclasses.replace(options, anchors=options.anchors or AUTO)
        resolved = super().resolve_options(options, request)
        if options.groups and resolved.experts == options.groups:  # a group has just one expert
            resolved = dataclasses.replace(resolved, top_k=options.top_k or 1)
        resolved.check_sizes()
        return resolved

    @classmethod
    def options_to_continue(
        cls, earlier: StoredRun, given: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        has_gate = earlier.predictor["common"]  # without one, the new run only takes the model
        return continuing.inherited_options(earlier, given) if has_gate else None

    @classmethod
    def plan(
        cls, options: ExtendedOptions, setting: FederatedSetting, run_trial: RunTrial
    ) -> FederatedSetting:
        if setting.earlier:
            return continuing.Continuation(options, setting, setting.earlier).planned()
        if options.new_experts:
            raise InputError("--new_experts adds to a run with a gate. Name one with --init RUN.")
        if plan := private_plan(options, setting):
            return dataclasses.replace(setting, plan=plan)
        if options.needs_several_experts:
            return SeveralExpertsPlanner(options, setting, run_trial).planned()
        return super().plan(options, setting, run_trial)

    def arrays_to_store(self, run: StoredRun, earlier: StoredRun | None) -> dict[str, Any]:
        if not self.process.common or self.setting.hides_clients:
            return {}
        return continuing.record_known_clients(Survey(self.options, self.setting), run, earlier)

    def implementation(self) -> tuple[type[DdomeRound], type[DdomeProcess]]:
        if self.setting.training.aggregation.private:
            return private_round(self.setting.training.aggregation), DdomeProcess
        if not self.options.sparse_flag:
            return super().implementation()
        return GroupedRound if self.options.groups else SparseRound, SparseProcess

    def first_model(self) -> Mixture:
        plan, model = self.setting.plan, self.setting.first_model or super().first_model()
        if "discriminant" not in plan:
            return model
        if self.options.groups:
            layers = np.array(plan["group_discriminants"], np.float32)
            return model._replace(gate=(*model.gate, layers[:, :-1], layers[:, -1]))
        # A kind's experts share its logit, and the larger ones get a head start.
        ranks = self.process.predictor.needs[: self._experts_per_kind].argsort().argsort()
        *hidden, kernel, bias = model.gate
        bias = _LOGITS_PER_RANK * np.float32(np.tile(ranks, len(bias)))
        return model._replace(gate=(*hidden, kernel.repeat(len(ranks), axis=1), bias))

    def only_anchors_train(self, round_number: int) -> bool:
        return "only_anchors" in self.setting.plan or super().only_anchors_train(round_number)

    def expert_for_anchor(self, number: int, kind: int) -> int | None:
        """Returns the largest expert of that kind that fits the anchor's budget, if any does."""
        needs, count = self.process.predictor.needs, self._experts_per_kind
        experts = [(kind * count + offset) % len(needs) for offset in range(count)]
        fitting = [key for key in experts if needs[key] <= self._budget_of(number)]
        return max(fitting, key=needs.__getitem__, default=None)

    def client_handle(self, number: int) -> runtime.ClientHandle:
        handle = super().client_handle(number)
        budget = [("budget", self._budget_of(number))] if self.options.budgets else []
        return dataclasses.replace(handle, arguments=(*handle.arguments, *budget))

    def new_client_state(self, number: int) -> dict[str, Any]:
        return empty_cache(self.process.predictor.bank) if self.options.cached_experts else {}

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        if not isinstance(self.process, SparseProcess):
            return super().run_round(state, cohort)
        if not self.options.cached_experts:
            return self.process.run_round(state, cohort.clients)
        caches = cohort.states or [self.new_client_state(0)] * len(cohort.clients)  # in a trial
        arguments = state, cohort.clients, caches
        return runtime.stream(cohort.save_state, self.process.run_round, *arguments)

    def versioned_rows(self, state: ServerState) -> list[tuple[list[Any], Any]]:
        if not isinstance(self.process, SparseProcess):
            return []
        stacks, versions = self.process.round.stacks(state), state.optimizer["versions"]
        return [
            (tf.nest.flatten(stack), versions[architecture :: len(stacks)])
            for architecture, stack in enumerate(stacks)
        ]

    def warnings(self, history: Sequence[dict[str, Any]]) -> list[str]:
        return [] if self.options.groups else super().warnings(history)  # groups have no `load_0`

    def describe_model(self) -> ModelDescription:
        description = super().describe_model()
        if others := self.options.expert_models[1:]:
            specs = [dataclasses.asdict(self.setting.specs[name]) for name in others]
            description.predictor["other_models"] = specs
            description.fixed["budget"] = np.int64(UNLIMITED)
        return description

    def _budget_of(self, number: int) -> int:
        return self._budgets.of(number, self.setting.population.ids[number])

    @property
    def _experts_per_kind(self) -> int:
        kinds = self.setting.plan.get("anchors")
        return max(self.process.predictor.experts // len(kinds), 1) if kinds else 1


class SeveralExpertsPlanner(Planner):
    """Never falls back to one expert, and splits the clients as finely as the options need."""

    options: ExtendedOptions
    may_drop_routing = False

    def find_kinds(self) -> list[Kind]:
        options, survey = self.options, self.survey
        kinds = survey.find_kinds(options.experts and options.experts // self._per_kind)
        wanted = options.fewest_experts(len(kinds))
        if options.budgets or options.experts or wanted == len(kinds):
            return kinds
        if wanted > (clients := len(seen_alone(survey.setting.population, hides=False))):
            raise InputError(
                f"{clients} clients are too few for the {wanted} experts that "
                f"{options.sparse_flag} needs here. Ask for fewer."
            )
        return survey.clusters(wanted)

    def plan_experts(self, kinds: list[Kind]) -> Plan:
        if not (groups := self.options.groups):
            return {**super().plan_experts(kinds), "experts": len(kinds) * self._per_kind}
        plan: Plan = {"experts": len(kinds)}
        if moments := self.moments_for_gate(kinds, outputs=groups):
            common, seed = self.survey.common, self.survey.setting.training.seed
            by_group = _deal_into_groups(moments, common, groups, seed)
            kinds = [kinds[index] for index in by_group.flat]
            members = [[moments[index] for index in group] for group in by_group]
            merged = [Moments._make(map(sum, zip(*group, strict=True))) for group in members]
            plan["discriminant"] = fit_discriminant(merged, common).tolist()
            plan["group_discriminants"] = [
                fit_discriminant(group, common).tolist() for group in members
            ]
        return {**plan, "anchors": [kind.anchors for kind in kinds]}

    @property
    def _per_kind(self) -> int:
        """With budgets, each kind of client has an expert of every model."""
        return len(self.options.expert_models) if self.options.budgets else 1


def _deal_into_groups(
    kinds: Sequence[Moments], common: CommonExpert, groups: int, seed: int
) -> np.ndarray:
    """Returns the indices of each group's kinds, [groups, size], with similar kinds together.

    This is k-means on the discriminant's logits, with an assignment that fills the groups equally.
    """
    points = mean_embeddings(kinds, common) @ fit_discriminant(kinds, common)[:-1]
    centres = KMeans(groups, n_init=10, random_state=seed).fit(points).cluster_centers_
    for _ in range(_K_MEANS_STEPS):
        distances = cdist(centres.repeat(len(kinds) // groups, 0), points, "sqeuclidean")
        by_group = linear_sum_assignment(distances)[1].reshape(groups, -1)
        centres = points[by_group].mean(axis=1)
    return by_group
