"""What DDOME settles before its first round: the common expert, and how many experts it needs.

The plan's keys are described in docs/formats.md.
"""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np
from scipy.stats import ttest_1samp

from keras_models.architectures.names import AS_IS
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import size_in_bytes
from keras_models.experts import routing
from keras_models.experts.routing import CommonExpert
from keras_models.tasks.metrics import METRICS
from tff_algos.methods.ddome import anchors, grouping, queries
from tff_algos.methods.ddome.anchors import Kind
from tff_algos.methods.ddome.clustering import MIN_CLIENTS_PER_CLUSTER
from tff_algos.methods.ddome.discriminant import fit_discriminant
from tff_algos.methods.ddome.options import AUTO, DdomeRunOptions
from tff_algos.templates.setting import FederatedSetting, Plan, RunTrial, Trial, sample

MAX_REPORTS = 2000
_SIGNIFICANCE = 0.05
_MAX_HELD_OUT = 6  # training clients that sit a trial out, and judge it with the validation clients
_log = logging.getLogger("fedweave")


class Planner:
    def __init__(
        self,
        options: DdomeRunOptions,
        setting: FederatedSetting,
        common_name: str,
        run_trial: RunTrial,
    ) -> None:
        self._options, self._setting, self._common_name = options, setting, common_name
        self._run_trial = run_trial
        self._asked = sample(setting.random(0), list(setting.population.ids), MAX_REPORTS)
        self._spent = {"bytes_down": 0, "bytes_up": 0, "trial_rounds": 0}

    def planned(self) -> FederatedSetting:
        """Returns the setting with its plan, and with any model that was trained for it."""
        options, original = self._options, self._setting
        needs_several = options.expert_models or options.groups
        chooses = options.anchors == AUTO and not (options.experts or needs_several)
        if chooses and len(self._asked) < 2 * MIN_CLIENTS_PER_CLUSTER and not self._given_anchors:
            return self._one_expert(
                original,
                f"{len(self._asked)} training clients are too few to tell kinds of client apart",
            )
        plan = self._prepare_common_expert()
        if options.anchors != AUTO:
            return self._finished(self._setting, plan)
        if not (kinds := self._enough_kinds() if needs_several else self._kinds()):
            return self._one_expert(original, "The clients do not fall into kinds")
        kinds, gate = self._first_gate(kinds)
        experts = options.experts or len(kinds) * self._sizes
        plan |= {"experts": experts, "anchors": [kind.anchors for kind in kinds], **gate}
        found = f"The clients fall into {len(kinds)} kinds"
        if not chooses:
            return self._finished(self._setting, plan)
        pays, evidence = self._routing_pays(plan)
        if not pays:
            return self._one_expert(original, f"{found}, but {evidence}")
        return self._finished(
            self._setting, {**plan, "reason": f"{found}, and each gets an expert: {evidence}."}
        )

    def _one_expert(self, setting: FederatedSetting, why: str) -> FederatedSetting:
        reason = f"Routing does not pay. {why}. So there is one expert, trained as by FedAvg."
        return self._finished(setting, {"experts": 1, "reason": reason})

    def _finished(self, setting: FederatedSetting, plan: Plan) -> FederatedSetting:
        if "reason" in plan:
            _log.info("%s", plan["reason"])
        return dataclasses.replace(setting, plan=plan and {**plan, **self._spent})

    def _prepare_common_expert(self) -> Plan:
        """Without rows at the server, the clients train and standardise the common expert."""
        setting, name, rounds = self._setting, self._common_name, self._options.common_rounds
        if "pretrain" in setting.population.pools:
            return {}
        if rounds and not name.startswith(AS_IS):
            _log.info("Training the common expert by %d rounds of FedAvg.", rounds)
            trial = self._trial(dataclasses.replace(setting, model=name), {"experts": 1}, rounds)
            starts = {**setting.starts, name: trial.model.expert(0)}
            self._setting = dataclasses.replace(setting, starts=starts)
        _, mean, scale = self._common
        like: list[Any] = [np.int32(0), *np.array([mean, scale], np.float64)]
        self._count_query(queries.Moments(*like), len(self._asked))
        return {"embedding_mean": mean.tolist(), "embedding_scale": scale.tolist()}

    @functools.cached_property
    def _network(self) -> Network:
        first, *_ = self._options.expert_names(self._setting.model)
        return Network(self._setting.start_model(first))

    @functools.cached_property
    def _embedder(self) -> Network:
        setting, name, classes = self._setting, self._common_name, self._network.classes
        embedder = queries.build_embedder(dataclasses.asdict(setting.specs[name]), classes)
        embedder.set_weights(routing.embedder(setting.start_model(name), classes).get_weights())
        return embedder

    @functools.cached_property
    def _common(self) -> CommonExpert:
        if "pretrain" in self._setting.population.pools:
            return CommonExpert.fit(self._embedder, self._setting.server_rows("pretrain")[0])
        return queries.standardize(self._embedder, self._network.rows_spec, self._asked)

    @property
    def _given_anchors(self) -> list[Kind]:
        """The dataset's anchors, if there is one for each domain or if clients stay hidden."""
        population, hidden = self._setting.population, self._setting.training.aggregation
        usable = hidden.hides_clients or (population.domains and not self._options.experts)
        return [Kind([number], [number]) for number in population.anchors] if usable else []

    def _kinds(self) -> list[Kind]:
        options, setting = self._options, self._setting
        if (given := self._given_anchors) or setting.training.aggregation.hides_clients:
            return given if len(given) > 1 else []
        return self._clusters(options.experts and options.experts // self._sizes)

    @property
    def _sizes(self) -> int:
        """With budgets, each kind of client has an expert of every model."""
        return len(self._options.expert_models) if self._options.budgets else 1

    def _enough_kinds(self) -> list[Kind]:
        """Returns the kinds, or more and finer ones if the groups or the models need that."""
        options, kinds = self._options, self._kinds()
        wanted = options.fewest_experts(len(kinds), options.top_k or 1)
        if options.budgets or options.experts or wanted == len(kinds):
            return kinds or self._clusters(1)
        if wanted > len(self._asked):
            raise InputError(
                f"{len(self._asked)} clients are too few for the {wanted} experts that "
                f"{options.sparse_flag} needs here. Ask for fewer."
            )
        return self._clusters(wanted)

    @functools.cached_property
    def _summaries(self) -> dict[int, queries.ClientSummary]:
        found = queries.summarize_clients(self._embedder, self._common, self._network, self._asked)
        self._count_query(next(iter(found.values())), len(found))
        return found

    def _clusters(self, count: int | None) -> list[Kind]:
        most, seed = self._options.anchors_per_expert, self._setting.training.seed
        return anchors.by_clustering(self._summaries, count, most, seed)

    def _first_gate(self, kinds: list[Kind]) -> tuple[list[Kind], Plan]:
        """Also returns the kinds in the order of their experts."""
        options, clients = self._options, [kind.clients for kind in kinds]
        training, groups = self._setting.training, options.groups
        if (
            training.aggregation.hides_clients
            or options.gate_learning_rate == 0
            or (groups or len(kinds)) > options.gate_width
            or not all(clients)
        ):
            return kinds, {}
        moments = queries.moments_by_kind(self._embedder, self._network.rows_spec, clients)
        self._count_query(moments[0], sum(map(len, clients)))
        if not groups:
            return kinds, {"discriminant": fit_discriminant(moments, self._common).tolist()}
        order = grouping.order_by_group(moments, self._common, groups, training.seed)
        first, second = grouping.fit_two_levels([moments[at] for at in order], self._common, groups)
        plan = {"discriminant": first.tolist(), "group_discriminants": second.tolist()}
        return [kinds[at] for at in order], plan

    def _routing_pays(self, plan: Plan) -> tuple[bool, str]:
        """Compares short runs with and without routing, client by client."""
        rounds, metric = self._options.trial_rounds, METRICS[self._setting.metric]
        if not rounds:
            return True, "no trial was asked for"
        _log.info("Trying %d experts against one, for %d rounds each.", plan["experts"], rounds)
        setting = self._holding_out({number for group in plan["anchors"] for number in group})
        routed, shared = (
            self._trial(setting, own, rounds).scores
            for own in (plan, {"experts": 1, "control": True})
        )
        pairs = np.array([(routed[name], shared[name]) for name in routed if name in shared])
        if len(pairs) < 2:
            return False, "there are too few held-out clients to check that routing helps"
        gains = metric.sign * (pairs[:, 0] - pairs[:, 1])
        pays = gains.mean() > 0 and (
            np.ptp(gains) == 0 or ttest_1samp(gains, 0, alternative="greater")[1] < _SIGNIFICANCE
        )
        with_routing, without = map(metric.format, pairs.mean(axis=0))
        doubt = "" if pays or gains.mean() <= 0 else ", which may be chance"
        return bool(pays), (
            f"in a trial of {rounds} rounds, {len(pairs)} held-out clients had {metric.title} "
            f"{with_routing} with routing and {without} without{doubt}"
        )

    def _holding_out(self, anchors: set[int]) -> FederatedSetting:
        setting, population = self._setting, self._setting.population
        others = [number for number in population.ids if number not in anchors]
        out = sample(setting.random(0), others, min(_MAX_HELD_OUT, len(others) // 2))
        return dataclasses.replace(setting, population=population.without(out))

    def _trial(self, setting: FederatedSetting, plan: Plan, rounds: int) -> Trial:
        # Without `adapt`, so that the plan is the same with and without it.
        local = dataclasses.replace(setting.training.local, adapt=False)
        training = setting.training._replace(local=local)
        trial = self._run_trial(dataclasses.replace(setting, plan=plan, training=training), rounds)
        self._spent["bytes_down"] += trial.bytes_down
        self._spent["bytes_up"] += trial.bytes_up
        self._spent["trial_rounds"] += rounds
        return trial

    def _count_query(self, answer: object, clients: int) -> None:
        self._spent["bytes_down"] += clients * size_in_bytes(self._common.weights)
        self._spent["bytes_up"] += clients * size_in_bytes(answer)
