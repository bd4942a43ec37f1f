"""Plans a run that has experts of several models, or groups of experts."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from keras_models.base.errors import InputError
from keras_models.experts.routing import CommonExpert
from tff_algos.methods.ddome import anchors
from tff_algos.methods.ddome.anchors import Kind
from tff_algos.methods.ddome.extensions.options import ExtendedOptions
from tff_algos.methods.ddome.planning import Planner, fit_discriminant, mean_embeddings
from tff_algos.methods.ddome.queries import Moments
from tff_algos.templates.setting import Plan

_K_MEANS_STEPS = 10


class SeveralExpertsPlanner(Planner):
    """Never falls back to one expert, and splits the clients as finely as the options need."""

    options: ExtendedOptions
    may_drop_routing = False

    def find_kinds(self) -> list[Kind]:
        options, survey = self.options, self.survey
        kinds = anchors.find_kinds(survey, options.experts and options.experts // self._per_kind)
        wanted = options.fewest_experts(len(kinds))
        if options.budgets or options.experts or wanted == len(kinds):
            return kinds
        if wanted > len(survey.clients):
            raise InputError(
                f"{len(survey.clients)} clients are too few for the {wanted} experts that "
                f"{options.sparse_flag} needs here. Ask for fewer."
            )
        return anchors.cluster_clients(survey, wanted)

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
