"""What DDOME decides before its first round: the common expert, the anchors, the first gate, and
whether routing helps at all. docs/formats.md describes the plan's keys.
"""

import collections
import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np
from scipy.stats import ttest_1samp

from keras_models.architectures.names import AS_IS
from keras_models.core.structures import Tensors
from keras_models.experts.routing import CommonExpert
from keras_models.tasks.registry import METRICS
from tff_algos.methods.ddome.options import AUTO, DdomeRunOptions
from tff_algos.methods.ddome.survey import (
    MIN_CLIENTS_PER_CLUSTER,
    Kind,
    Moments,
    Survey,
    seen_alone,
)
from tff_algos.templates.setting import FederatedSetting, Plan, RunTrial, Trial

# The kinds are already known to be distinct, and the trial trains without a fold of the clients,
# which understates the gain. A stricter level missed most of the gains that a whole run then had.
_SIGNIFICANCE = 0.35
_FOLDS = 3
_ENOUGH_JUDGES = 40  # clients. Their gains differ by some three points, so ten can't show one
_RIDGE = 0.01
# The share of the spread between kinds that is added to the covariance. Without it, one very
# distinct kind sets the scale, the others' logits nearly tie, and rounds then merge their experts.
_BETWEEN_KINDS = 0.3
_MAX_LOGIT = 6.0  # of a kind's mean embedding. Larger logits would make SGD on the gate unstable
_log = logging.getLogger("fedweave")


class Planner:
    """Makes the plan of a new run."""

    def __init__(
        self, options: DdomeRunOptions, setting: FederatedSetting, run_trial: RunTrial
    ) -> None:
        self.options, self.survey = options, Survey(options, setting)
        self._original, self._run_trial, self._trial_rounds = setting, run_trial, 0

    def planned(self) -> FederatedSetting:
        """Returns the setting with its plan, and with any common expert that was trained for it."""
        survey = self.survey
        if self.options.anchors == AUTO and self.options.experts == 1:
            return self._finished(self._original, {"experts": 1})
        if self.may_drop_routing and (why := self._why_kinds_are_unknown()):
            return self._one_expert(why)
        plan = self._prepare_common_expert()
        if self.options.anchors != AUTO:
            return self._finished(survey.setting, plan)
        if not (kinds := self.find_kinds()):
            return self._one_expert("The clients do not fall into kinds")
        plan |= self.plan_experts(kinds)
        finding = f"The clients fall into {len(kinds)} kinds"
        if self.may_drop_routing and not self.options.trial_rounds:
            plan["reason"] = f"{finding}, and each gets an expert."
        elif self.may_drop_routing:
            pays, evidence = self._routing_pays(plan)
            if not pays:
                return self._one_expert(f"{finding}, but {evidence}")
            plan["reason"] = f"{finding}, and each gets an expert: {evidence}."
        return self._finished(survey.setting, plan)

    @property
    def may_drop_routing(self) -> bool:
        """Whether the options leave it to the plan to choose between routing and one model."""
        return self.options.anchors == AUTO and not self.options.experts

    def _why_kinds_are_unknown(self) -> str | None:
        setting, clients = self._original, len(self.survey.clients)
        population, is_few = setting.population, clients < 2 * MIN_CLIENTS_PER_CLUSTER
        if not population.at_sites:
            has_anchors = self.survey.uses_dataset_anchors and population.anchors
            few = f"{clients} training clients are too few to tell kinds of client apart"
            return few if is_few and not has_anchors else None
        if setting.hides_clients:
            return "Secure sums hide what would tell kinds of site apart"
        sites = len(seen_alone(population, hides=False))
        few = f"{sites} sites can give a summary, too few to tell kinds of site apart"
        return few if sites < 2 * MIN_CLIENTS_PER_CLUSTER else None

    def find_kinds(self) -> list[Kind]:
        """Returns the kinds of client, or nothing if there are fewer than two."""
        kinds = self.survey.find_kinds(self.options.experts)
        return kinds if len(kinds) > 1 else []

    def plan_experts(self, kinds: list[Kind]) -> Plan:
        """Gives each kind an expert, and fits the first gate to the kinds where it can."""
        plan = {
            "experts": self.options.experts or len(kinds),
            "anchors": [kind.anchors for kind in kinds],
        }
        if moments := self.moments_for_gate(kinds, outputs=len(kinds)):
            return {**plan, "discriminant": fit_discriminant(moments, self.survey.common).tolist()}
        return plan

    def moments_for_gate(self, kinds: list[Kind], outputs: int) -> list[Moments]:
        """Returns each kind's moments, or nothing if the gate has to start random."""
        clients = [kind.clients for kind in kinds]
        setting = self.survey.setting
        fits = outputs <= self.options.gate_width and all(clients)
        if setting.hides_clients or self.options.gate_learning_rate == 0 or not fits:
            return []
        moments = self.survey.moments(clients, diagonal=setting.population.at_sites)
        return moments if all(kind.rows for kind in moments) else []

    def _prepare_common_expert(self) -> Plan:
        """Lets the clients train and standardise the common expert, if the server has no rows."""
        setting, rounds = self._original, self.options.common_rounds
        if "pretrain" in setting.population.pools:
            return {}
        name = self.options.common_name(setting.model)
        if rounds and not name.startswith(AS_IS):
            _log.info("Training the common expert by %d rounds of FedAvg.", rounds)
            trial = self._trial(dataclasses.replace(setting, model=name), {"experts": 1}, rounds)
            starts = {**setting.starts, name: trial.model.expert(0)}
            self.survey.setting = dataclasses.replace(setting, starts=starts)
        _, mean, scale = self.survey.common
        return {"embedding_mean": mean.tolist(), "embedding_scale": scale.tolist()}

    def _routing_pays(self, plan: Plan) -> tuple[bool, str]:
        """Compares short runs with and without routing. Returns the verdict and its reason."""
        setting = self.survey.setting
        _log.info("Trying %d experts against one.", plan["experts"])
        scores = collections.defaultdict(list)  # validation clients judge every fold
        for held_out in self._folds(plan["anchors"]):
            rest = dataclasses.replace(setting, population=setting.population.without(held_out))
            anchors = [[n for n in tied if n not in held_out] for tied in plan["anchors"]]
            routed, shared = self._both_sides(rest, plan | {"anchors": anchors})
            for name in (name for name in routed if name in shared):
                scores[name].append((routed[name], shared[name]))
            if len(scores) >= _ENOUGH_JUDGES:
                break

        pairs = np.array([np.mean(by_fold, axis=0) for by_fold in scores.values()])
        if len(pairs) < 2:
            return False, "there are too few held-out clients to check that routing helps"
        metric = METRICS[setting.metric]
        gains = metric.sign * (pairs[:, 0] - pairs[:, 1])
        pays = gains.mean() > 0 and (
            np.ptp(gains) == 0 or ttest_1samp(gains, 0, alternative="greater")[1] < _SIGNIFICANCE
        )
        with_routing, without = map(metric.format, pairs.mean(axis=0))
        doubt = "" if pays or gains.mean() <= 0 else ", which may be chance"
        return bool(pays), (
            f"in a trial, {len(pairs)} held-out clients had {metric.title} "
            f"{with_routing} with routing and {without} without{doubt}"
        )

    def _both_sides(self, setting: FederatedSetting, plan: Plan) -> list[dict[str, float]]:
        """Returns the clients' scores with routing and without. Both sides go on from one trained
        model, so that little else differs between them."""
        control, rounds = {"experts": 1, "control": True}, self.options.trial_rounds
        trained = self._trial(setting, control, rounds).model.expert(0)
        setting = dataclasses.replace(setting, first_expert=trained)
        more = math.ceil(rounds / 2) if "discriminant" in plan else rounds  # a random gate is slow
        return [self._trial(setting, side, more).scores for side in (plan, control)]

    def _folds(self, anchors: Sequence[Sequence[int]]) -> list[list[int]]:
        """Lists the training clients that sit each trial out, and judge it beside the validation
        clients. Every fold leaves each expert an anchor."""
        setting = self.survey.setting
        population, tied = setting.population, set().union(*anchors)
        others = setting.random(0).permutation([n for n in population.ids if n not in tied])
        free = [*(n for numbers in anchors if numbers[1:] for n in numbers), *map(int, others)]
        # The run's first sum less a trial's is the update of those who sit it out.
        free = [number for number in free if population.may_train([number], hides=False)]
        folds = (free[fold::_FOLDS][-_ENOUGH_JUDGES:] for fold in range(_FOLDS))
        return [fold for fold in folds if fold] or [[]]

    def _trial(self, setting: FederatedSetting, plan: Plan, rounds: int) -> Trial:
        trial = self._run_trial(dataclasses.replace(setting, plan=plan), rounds)
        self.survey.traffic["bytes_down"] += trial.bytes_down
        self.survey.traffic["bytes_up"] += trial.bytes_up
        self._trial_rounds += rounds
        return trial

    def _one_expert(self, why: str) -> FederatedSetting:
        reason = f"Routing does not pay. {why}. So there is one expert, trained as by FedAvg."
        return self._finished(self._original, {"experts": 1, "reason": reason})

    def _finished(self, setting: FederatedSetting, plan: Plan) -> FederatedSetting:
        if "reason" in plan:
            _log.info("%s", plan["reason"])
        cost = {**self.survey.traffic, "trial_rounds": self._trial_rounds}
        return dataclasses.replace(setting, plan=plan and plan | cost)


def fit_discriminant(kinds: Sequence[Moments], common: CommonExpert) -> np.ndarray:
    """Fits a linear discriminant to the kinds, which count as equally likely.

    It becomes the first gate: rounds teach a random gate slowly, since each client shows it only
    one expert. It maps a standardised embedding to logits, [width + 1, kinds], with the bias last.
    """
    rows = sum(kind.rows for kind in kinds)
    within = sum(kind.scatter for kind in kinds) / rows / np.outer(common.scale, common.scale)
    means = mean_embeddings(kinds, common)
    width = means.shape[1]
    covariance = within + _BETWEEN_KINDS * np.cov(means.T, bias=True)
    kernel = np.linalg.solve(covariance + (_RIDGE + width / rows) * np.eye(width), means.T)
    affine = np.vstack([kernel, -0.5 * np.diag(means @ kernel)])
    affine -= affine.mean(axis=1, keepdims=True)
    typical = np.diag(means @ affine[:-1] + affine[-1]).mean()
    return (affine * _MAX_LOGIT / max(typical, _MAX_LOGIT)).astype(np.float32)


def mean_embeddings(kinds: Sequence[Moments], common: CommonExpert) -> np.ndarray:
    return np.stack([(kind.sums / kind.rows - common.mean) / common.scale for kind in kinds])


def discriminant_as_gate(affine: np.ndarray, gate: Tensors) -> Tensors:
    """Writes a discriminant into a gate's first hidden units. The others start without effect."""
    kernel, bias = map(np.array, gate[:2])
    kinds = affine.shape[1]
    kernel[:, :kinds], bias[:kinds] = affine[:-1], affine[-1]
    return kernel, bias, np.eye(len(bias), kinds, dtype=np.float32), np.zeros(kinds, np.float32)
