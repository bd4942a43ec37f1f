"""Continues an earlier run: with experts for a new kind of client, or another common expert.

Both change the gate in closed form, before the first round.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import logsumexp
from sklearn.cluster import KMeans

from keras_models.architectures.names import AS_IS
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import Tensors, Weights, size_in_bytes
from keras_models.experts import routing
from keras_models.experts.known_clients import MAX_WIDTH, ClientMean, KnownClients
from keras_models.experts.routing import CommonExpert, Mixture
from keras_models.predictors.registry import build_predictor
from tff_algos.analytics.known_clients import describe_clients
from tff_algos.methods.ddome import anchors, queries
from tff_algos.methods.ddome.options import AUTO, DdomeRunOptions
from tff_algos.methods.ddome.planning import MAX_REPORTS
from tff_algos.templates.setting import FederatedSetting, Plan, sample

_RIDGE = 0.001
_LEAD, _SLACK = 6.0, 0.25  # see `with_new_expert`
_log = logging.getLogger("fedweave")


class Continuation:
    def __init__(self, options: DdomeRunOptions, setting: FederatedSetting) -> None:
        assert setting.earlier
        self._options, self._setting, self._earlier = options, setting, setting.earlier
        self._spec = {**self._earlier.predictor, "adaptation": False}
        self._predictor, self._parameters = build_predictor(self._spec), self._earlier.parameters
        self._asked = sample(setting.random(0), list(setting.population.ids), MAX_REPORTS)
        self._spent = {"bytes_down": 0, "bytes_up": 0}

    def planned(self) -> FederatedSetting:
        """Returns the setting with its plan, and with the model that the first round takes."""
        setting, (model, fixed) = self._setting, self._parameters
        clients, scatter = describe_clients(self._spec, self._parameters, self._asked)
        answer = next(iter(clients.values())), scatter
        self._count(len(clients), (model.gate, fixed["common"]), answer)
        plan: Plan = {"anchors": self._anchors_that_stay(clients)}
        reason = f"It continues a run of {self._predictor.experts} experts."
        if self._options.new_experts:
            kinds = self._new_kinds(clients)
            model = self._grown(model, kinds, clients, scatter)
            plan = {"anchors": [[]] * self._predictor.experts + kinds, "only_anchors": True}
            reason += (
                f" It adds {len(kinds)} for {sum(map(len, kinds))} clients, and only they train."
            )
        common, name = fixed["common"], self._options.common_name(setting.model)
        if name == self._spec["common"]["name"]:
            reason += f" It keeps that run's common expert, {name.removeprefix(AS_IS)}."
        else:
            model, common, kept = self._with_common_expert(model, name)
            reason += f" The new common expert explains {kept:.0%} of the old one's embeddings."
        _log.info("%s", reason)
        plan |= {
            "experts": len(plan["anchors"]),
            "gate_width": len(model.gate[1]),
            "embedding_mean": common.mean.tolist(),
            "embedding_scale": common.scale.tolist(),
            "reason": reason,
        }
        return dataclasses.replace(setting, plan=plan | self._spent, first_model=model)

    def _anchors_that_stay(self, clients: Mapping[int, ClientMean]) -> list[list[int]]:
        """An id may now be another client's, so the gate must agree with the anchor's expert."""
        ids, before = self._setting.population.ids, self._spec["anchors"]
        kept: list[list[int]] = [[] for _ in range(self._predictor.experts)]
        for number, client in clients.items():
            if before.get(ids[number]) == client.expert:
                kept[client.expert].append(number)
        return kept

    def _new_kinds(self, clients: Mapping[int, ClientMean]) -> list[list[int]]:
        """Returns the clients of each new expert: those named, or else the unfamiliar ones."""
        options, known, wanted = self._options, self._known, self._options.new_experts
        if options.anchors != AUTO:
            kinds = anchors.by_name(options.anchors, self._setting.population.ids)
            if len(kinds) != wanted:
                raise InputError(
                    f"--anchors must list the clients of each of the {wanted} new experts, such "
                    "as oslo+lima for one."
                )
            return kinds
        _, rows, means = map(np.array, zip(*clients.values(), strict=True))
        is_new = known.distances(means, np.float32(rows)).numpy() > known.limit
        if is_new.sum() < wanted:
            raise InputError(
                f"{is_new.sum()} of these clients are unlike those that the run has seen, too few "
                f"for --new_experts {wanted}. Name the clients instead: --anchors oslo+lima."
            )
        points, numbers = means[is_new] @ known.whitening, np.array([*clients])[is_new]
        found = KMeans(wanted, n_init=10, random_state=self._setting.training.seed).fit(points)
        return [numbers[found.labels_ == kind].tolist() for kind in range(wanted)]

    @property
    def _known(self) -> KnownClients:
        if not self._earlier.known_clients:
            raise InputError(
                "The run in --init has no record of its clients, which --new_experts needs. "
                "Train it with --resume first."
            )
        return self._earlier.known_clients

    def _grown(
        self,
        model: Mixture,
        kinds: list[list[int]],
        clients: Mapping[int, ClientMean],
        scatter: np.ndarray,
    ) -> Mixture:
        bank, count = self._predictor.bank, self._predictor.experts
        new = {number: count + at for at, kind in enumerate(kinds) for number in kind}
        if lacking := [self._setting.population.ids[n] for n in new if n not in clients]:
            raise InputError(f"The client {lacking[0]!r} has no rows, or did not answer.")
        placed = [one._replace(expert=new.get(n, one.expert)) for n, one in clients.items()]
        known, gate = KnownClients.fit(placed, scatter, count + len(kinds), self._known), model.gate
        stacks, names = bank.stacks(model.experts), self._options.expert_names(self._setting.model)
        for key in range(count, count + len(kinds)):
            gate, at = with_new_expert(gate, known), bank.architecture(key)
            stacks[at] = _with_row(stacks[at], self._start(names[at]))
        return model._replace(gate=gate, experts=bank.joined(stacks))

    def _start(self, name: str) -> Weights:
        """The server's rows may now include the new kind, which the earlier start never saw."""
        if "pretrain" in self._setting.population.pools:
            return self._earlier.pretrain(name)
        return self._setting.starts[name]

    def _with_common_expert(self, model: Mixture, name: str) -> tuple[Mixture, CommonExpert, float]:
        """Also returns the share of the old embeddings' variance that the new ones explain."""
        old, spec = self._parameters.fixed["common"], self._setting.specs[name]
        embedder: Network = routing.embedder(self._setting.start_model(name), spec.classes)
        weights, width = (old.weights, embedder.get_weights()), len(old.mean)
        moments = queries.joint_moments(self._spec, dataclasses.asdict(spec), weights, self._asked)
        self._count(len(self._asked), weights, moments)
        mean = moments.sums / moments.rows
        covariance = moments.products / moments.rows - np.outer(mean, mean)
        own, variance = np.asarray([mean, np.diag(covariance).clip(0)], np.float32)[:, width:]
        common = CommonExpert.of(weights[1], own, variance, int(moments.rows))
        scale = np.concatenate([old.scale, common.scale])
        covariance /= np.outer(scale, scale)
        ridge = _RIDGE * np.eye(embedder.width)
        kernel = np.linalg.solve(covariance[width:, width:] + ridge, covariance[width:, :width])
        explained = np.sum(kernel * covariance[width:, :width]) / np.trace(
            covariance[:width, :width]
        )
        gate = on_other_embeddings(model.gate, kernel, (mean[:width] - old.mean) / old.scale)
        return model._replace(gate=gate), common, explained

    def _count(self, clients: int, sent: Any, answer: Any) -> None:
        self._spent["bytes_down"] += clients * size_in_bytes(sent)
        self._spent["bytes_up"] += clients * size_in_bytes(answer)


def with_new_expert(gate: Tensors, known: KnownClients) -> Tensors:
    """Adds a logit for the next expert of `known`, and leaves the others as they are.

    A new hidden unit for each old expert measures where an embedding lies between the new centre
    (0) and that expert's (1). The logit leads the old ones by `_LEAD` up to `_SLACK`, and has lost
    that lead halfway to any old centre.
    """
    kernel, bias, output, output_bias = gate
    key, beyond = len(output_bias), ((0, max(len(kernel) - MAX_WIDTH, 0)), (0, 0))
    centres = known.centres[[key, *np.flatnonzero(known.rows[:key])]]
    apart = (centres[1:] - centres[0]) @ known.whitening
    directions = known.whitening @ apart.T / np.sum(apart**2, axis=1).clip(1e-6)
    old_logits = routing.dense_layers(gate, np.pad(centres.T, beyond).T)
    grown = np.pad(output, ((0, len(apart)), (0, 1)))
    grown[len(bias) :, key] = -_LEAD / (0.5 - _SLACK)
    return (
        np.hstack([kernel, np.pad(directions, beyond)]),
        np.concatenate([bias, -centres[0] @ directions - _SLACK]),
        grown,
        np.append(output_bias, np.float32(logsumexp(old_logits, axis=1).max() + _LEAD)),
    )


def on_other_embeddings(gate: Tensors, kernel: np.ndarray, offset: np.ndarray) -> Tensors:
    """Returns the gate for embeddings from which `new @ kernel + offset` predicts the old ones."""

    def composed(layer: Sequence[np.ndarray]) -> list[Any]:
        return [np.float32(kernel @ layer[0]), np.float32(layer[1] + offset @ layer[0])]

    of_groups = composed(gate[4:]) if gate[4:] else ()
    return *composed(gate[:2]), *gate[2:4], *of_groups


def _with_row(stacked: Weights, new: Weights) -> Weights:
    trainable, statistics = (
        tuple(np.concatenate([rows, [row]]) for rows, row in zip(*part, strict=True))
        for part in zip(stacked[:2], new[:2], strict=True)
    )
    return Weights(trainable, statistics, stacked.frozen)
