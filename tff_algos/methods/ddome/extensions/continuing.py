"""Continues the run in `--init`, with experts for new kinds of client or another common expert.

Both change the gate in closed form, before the first round. So that a later run can tell which
clients are new, every finished run records those that its gate has seen.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tree
from scipy.special import logsumexp
from sklearn.cluster import KMeans

from keras_models.architectures.names import AS_IS
from keras_models.base.errors import InputError
from keras_models.base.options import Options
from keras_models.core.network import Network
from keras_models.core.structures import Tensors, Weights
from keras_models.experts import routing
from keras_models.experts.known_clients import MAX_WIDTH, ClientMean, KnownClients
from keras_models.experts.routing import CommonExpert, Mixture
from keras_models.predictor_registry import build_predictor
from keras_models.predictors.base import Parameters
from tff_algos.core.tracing import traced
from tff_algos.methods.ddome import at_sites
from tff_algos.methods.ddome.extensions.options import ExtendedOptions
from tff_algos.methods.ddome.options import AUTO, adjusts_by_default
from tff_algos.methods.ddome.survey import (
    Moments,
    Survey,
    anchors_by_name,
    build_embedder,
    features_of,
    handles,
    moments_of,
    seen_alone,
    standardized,
)
from tff_algos.options.rounds import AggregationOptions
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import PerClient, Sum
from tff_algos.templates.setting import NO_LABEL_MIX, FederatedSetting, Plan, StoredRun

_DECIDED_BY_THE_MODEL = (
    *("model", "encoder", "max_tokens", "adapt", "loss"),
    *("expert_models", "expert_layers", "experts", "groups", "gate_width"),
)
_RIDGE = 0.001
_LEAD, _SLACK = 6.0, 0.25  # see `_with_new_expert`
_log = logging.getLogger("fedweave")
_KNOWN_CLIENTS = "known_clients"  # the name under which a run stores them


def inherited_options(earlier: StoredRun, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that `earlier` trained with, and refuses to change its model's shape."""
    used = _part(ExtendedOptions, earlier.options)
    used = used.planned(earlier.plan, adjusts=bool(earlier.options["logit_adjustment"]))
    inherited = earlier.options | vars(used.filled(commitment=0.0))
    if inherited["logit_adjustment"] is None and not adjusts_by_default(earlier.plan):
        inherited["logit_adjustment"] = False
    inherited |= {"experts": None, "anchors": AUTO, "anchor_rounds": 0, "new_experts": 0}
    requested = {**inherited, **given}
    for name in (*_DECIDED_BY_THE_MODEL, *(() if requested["new_experts"] else ["anchors"])):
        if requested[name] != inherited[name]:
            raise InputError(f"The model in {earlier.path} decides --{name}. Leave it out.")
    # Without `given`, the driver only asks whether this method continues runs.
    if given and _part(AggregationOptions, requested).hides_clients:
        raise _needs_means(earlier)
    return inherited


def _needs_means(earlier: StoredRun) -> InputError:
    return InputError(
        f"To continue {earlier.path}, the server must see each client's mean embedding, which "
        "privacy and secure sums forbid. Train a new run."
    )


def _part(options_class: type[Options], options: Mapping[str, Any]) -> Any:
    return options_class(**{f.name: options[f.name] for f in dataclasses.fields(options_class)})


class Continuation:
    """Makes the plan of a run that continues `earlier`."""

    def __init__(
        self, options: ExtendedOptions, setting: FederatedSetting, earlier: StoredRun
    ) -> None:
        if setting.hides_clients:
            raise _needs_means(earlier)
        self._options, self._setting, self._earlier = options, setting, earlier
        self._survey, self._spec = Survey(options, setting), earlier.predictor

    def planned(self) -> FederatedSetting:
        """Returns the setting with its plan, and with the model that the first round takes."""
        setting, experts = self._setting, self._spec["experts"]
        parameters = self._earlier.load_parameters()
        model, common = parameters.model, parameters.fixed["common"]
        clients, scatter = _describe_clients(self._survey, self._spec, parameters)
        plan: Plan = {"anchors": self._anchors_that_stay(clients)}
        reason = f"It continues a run of {experts} experts."
        if self._options.new_experts:
            kinds, model = self._add_experts(model, clients, scatter)
            plan = {"anchors": [[]] * experts + kinds, "only_anchors": True}
            reason += (
                f" It adds {len(kinds)} for {sum(map(len, kinds))} clients, and only they train."
            )
        name = self._options.common_name(setting.model)
        if name == self._spec["common"]["name"]:
            reason += f" It keeps that run's common expert, {name.removeprefix(AS_IS)}."
        else:
            model, common, explained = self._replace_common_expert(model, common)
            reason += (
                f" The new common expert explains {explained:.0%} of the old one's embeddings."
            )
        _log.info("%s", reason)
        plan |= {
            "experts": len(plan["anchors"]),
            "gate_width": len(model.gate[1]),
            "embedding_mean": common.mean.tolist(),
            "embedding_scale": common.scale.tolist(),
            "reason": reason,
            **({NO_LABEL_MIX: True} if self._spec["adapt"] else {}),
        }
        return dataclasses.replace(setting, plan=plan | self._survey.traffic, first_model=model)

    def _anchors_that_stay(self, clients: Mapping[int, ClientMean]) -> list[list[int]]:
        """Keeps an anchor only if the gate still agrees, since its id may now name other rows."""
        ids, tied = self._setting.population.ids, self._spec["anchors"]
        kept: list[list[int]] = [[] for _ in range(self._spec["experts"])]
        for number, client in clients.items():
            if tied.get(ids[number]) == client.expert:
                kept[client.expert].append(number)
        return kept

    def _add_experts(
        self, model: Mixture, clients: Mapping[int, ClientMean], scatter: np.ndarray
    ) -> tuple[list[list[int]], Mixture]:
        """Returns the clients of each new expert, and the model with those experts."""
        if not (known := _load_known_clients(self._earlier)):
            raise InputError(
                "The run in --init has no record of its clients, which --new_experts needs. "
                "If it is unfinished, train it with --resume first."
            )
        routed: Any = build_predictor(self._spec).unadapted
        bank, kinds = routed.bank, self._new_kinds(clients, known)
        new = {number: key for key, kind in enumerate(kinds, bank.experts) for number in kind}
        if absent := [self._setting.population.ids[n] for n in new if n not in clients]:
            raise InputError(f"The client {absent[0]!r} has too few rows, or did not answer.")
        moved = [mean._replace(expert=new.get(n, mean.expert)) for n, mean in clients.items()]
        known = KnownClients.fit(moved, scatter, bank.experts + len(kinds), known)
        gate, stacks = model.gate, bank.stacks(model.experts)
        for key in range(bank.experts, bank.experts + len(kinds)):
            gate, architecture = _with_new_expert(gate, known), bank.architecture(key)
            stack, start = stacks[architecture], self._start(architecture)
            grown = tree.map_structure(lambda a, b: np.concatenate([a, [b]]), stack[:2], start[:2])
            stacks[architecture] = Weights._make((*grown, stack.frozen))
        return kinds, model._replace(gate=gate, experts=bank.joined(stacks))

    def _new_kinds(self, clients: Mapping[int, ClientMean], known: KnownClients) -> list[list[int]]:
        """Returns the clients of each new expert: those named, or else the unfamiliar ones."""
        wanted = self._options.new_experts
        if self._options.anchors != AUTO:
            kinds = anchors_by_name(self._options.anchors, self._setting.population.ids)
            if len(kinds) != wanted:
                raise InputError(
                    f"--anchors must list the clients of each of the {wanted} new experts, such "
                    "as oslo+lima for one."
                )
            return kinds
        if not clients:
            raise InputError("No site has enough people to train a new expert alone.")
        _, rows, means = map(np.array, zip(*clients.values(), strict=True))
        is_new = known.distances(means, np.float32(rows)).numpy() > known.limit
        if is_new.sum() < wanted:
            raise InputError(
                f"{is_new.sum()} of these clients are unlike those that the run has seen, too few "
                f"for --new_experts {wanted}. Name the clients instead: --anchors oslo+lima."
            )
        points, numbers = means[is_new] @ known.whitening, np.array([*clients])[is_new]
        k_means = KMeans(wanted, n_init=10, random_state=self._setting.training.seed).fit(points)
        return [numbers[k_means.labels_ == kind].tolist() for kind in range(wanted)]

    def _start(self, architecture: int) -> Weights:
        """Pretrains a new expert afresh, since the server's rows may now include the new kind."""
        name = self._options.expert_names(self._setting.model)[architecture]
        if self._earlier.pretrain and "pretrain" in self._setting.population.pools:
            return self._earlier.pretrain(name)
        return self._setting.starts[name]

    def _replace_common_expert(
        self, model: Mixture, old: CommonExpert
    ) -> tuple[Mixture, CommonExpert, float]:
        """Regresses the old embeddings on the new ones, and folds that into the gate.

        It also returns the new common expert, and the share of variance that the regression keeps.
        """
        survey, width = self._survey, len(old.mean)
        old_embedder = build_embedder(self._spec["common"], survey.expert.classes)
        old_embedder.set_weights(old.weights)
        rows, sums, products = self._joint_moments([old_embedder, survey.embedder])
        mean, squares = sums / rows, np.diag(products) / rows
        new = standardized(survey.embedder.get_weights(), rows, mean[width:], squares[width:])
        scale = np.concatenate([old.scale, new.scale])
        covariance = (products / rows - np.outer(mean, mean)) / np.outer(scale, scale)
        ridge, cross = _RIDGE * np.eye(len(new.mean)), covariance[width:, :width]
        kernel = np.linalg.solve(covariance[width:, width:] + ridge, cross)
        offset = (mean[:width] - old.mean) / old.scale

        gate = list(model.gate)
        for first in range(0, len(gate), 4):  # the first layer, and any layers of groups
            weights, bias = gate[first : first + 2]
            gate[first : first + 2] = map(np.float32, (kernel @ weights, bias + offset @ weights))
        explained = np.sum(kernel * cross) / np.trace(covariance[:width, :width])
        return model._replace(gate=tuple(gate)), new, explained

    def _joint_moments(self, embedders: list[Network]) -> Moments:
        """Real sites keep the products of their features, so the server's rows stand in."""
        setting = self._setting
        if not setting.population.at_sites:
            return self._survey.moments([self._survey.clients], embedders)[0]
        if "pretrain" not in setting.population.pools:
            raise InputError(
                "At real sites, another --common_expert is fitted on the coordinator's rows. Pass "
                "--server_data FILE."
            )
        weights = [embedder.get_weights() for embedder in embedders]
        features = features_of(embedders, weights, setting.server_rows("pretrain")[0])
        return Moments._make(map(np.asarray, moments_of(features, diagonal=False)))


def _with_new_expert(gate: Tensors, known: KnownClients) -> Tensors:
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


def _load_known_clients(run: StoredRun) -> KnownClients | None:
    """Returns what a run recorded of its clients, or None if it is unfinished or hides them."""
    return run.load_arrays(_KNOWN_CLIENTS, KnownClients._make(KnownClients._fields))


def record_known_clients(
    survey: Survey, run: StoredRun, earlier: StoredRun | None
) -> dict[str, KnownClients]:
    """Asks the clients of a finished run for their mean embeddings, and returns what to store."""
    population, before = survey.setting.population, None
    if population.client_count > len(seen_alone(population, hides=False)):
        _log.info(
            "The run keeps no record of its clients, since a site is small or has several. So its "
            "export can't tell whether a client is unfamiliar."
        )
        return {}
    # A run that adds experts may have none of the earlier kinds of client in its data.
    if run.options["new_experts"] and not (before := _load_known_clients(earlier or run)):
        _log.warning(
            "The run in --init is gone, so clients that only it had will count as unfamiliar. Put "
            "it back at %s, and train with --resume.",
            run.options["init"],
        )
    clients, scatter = _describe_clients(survey, run.predictor, run.load_parameters())
    if not clients:
        return {}
    known = KnownClients.fit([*clients.values()], scatter, run.predictor["experts"], before)
    return {_KNOWN_CLIENTS: known}


def _describe_clients(
    survey: Survey, spec: dict[str, Any], parameters: Parameters
) -> tuple[dict[int, ClientMean], np.ndarray]:
    """Returns the mean of each client that has rows and answers, and the sum of their scatters.

    `spec` and `parameters` are those of a routed predictor. The server sees every mean.
    """
    if survey.setting.population.at_sites:
        return _describe_sites(survey, spec, parameters)
    sent = parameters.model.gate, parameters.fixed["common"]
    results = build_description(spec)(sent, handles(survey.clients))
    answers, scatter = zip(survey.clients, results["mean"], strict=True), results["scatter"]
    clients = {number: mean for number, mean in answers if mean and mean.rows}
    survey.count(len(clients), sent, (next(iter(clients.values())), scatter))
    return clients, scatter


def _describe_sites(
    survey: Survey, spec: dict[str, Any], parameters: Parameters
) -> tuple[dict[int, ClientMean], np.ndarray]:
    """Describes each real site that may be seen alone as one client, from its screened moments.

    A unit that is zero at some site may have been withheld, and so counts for nothing.
    """
    predictor: Any = build_predictor(spec).unadapted
    weights, mean, scale = parameters.fixed["common"]
    embedder = build_embedder(spec["common"], survey.expert.classes)
    embedder.set_weights(weights)
    sites, scatter = {}, np.zeros((len(mean), len(mean)))
    for number in seen_alone(survey.setting.population, hides=False):
        (moments,) = survey.moments([[number]], [embedder], diagonal=True)
        if moments.rows:
            centre = np.asarray((moments.sums / moments.rows - mean) / scale, np.float32)
            logits = predictor.router.logits(parameters.model.gate, tf.constant(centre[None]))
            expert = int(predictor.router.select(logits)[0][0])
            sites[number] = ClientMean(expert, moments.rows, centre[:MAX_WIDTH])
            scatter += moments.scatter / np.outer(scale, scale)
            scatter += np.diag((moments.products == 0) * moments.rows * at_sites.IGNORED**2)
    return sites, scatter[:MAX_WIDTH, :MAX_WIDTH]


def build_description(spec: dict[str, Any]) -> tff.Computation:
    """`(<gate, common>@SERVER, {<x, y>}@CLIENTS -> <mean={ClientMean}@CLIENTS, scatter@SERVER>)`"""
    predictor: Any = build_predictor(spec).unadapted
    (model, fixed), router = predictor.stored_spec, predictor.router

    @traced((model.gate, fixed["common"]), predictor.network.rows_spec)
    def describe(sent: Any, rows: Any) -> dict[str, Any]:
        gate, common = sent
        embeddings = predictor.embed(common, rows[0])
        experts, _ = router.select(router.logits(gate, embeddings))
        x, count = embeddings[:, :MAX_WIDTH], tf.shape(embeddings)[0]
        mean = tf.reduce_sum(x, axis=0) / tf.cast(tf.maximum(count, 1), tf.float32)
        scatter = tf.matmul(x - mean, x - mean, transpose_a=True)
        return {"mean": ClientMean(experts[0], count, mean), "scatter": scatter}

    return build_query(describe, {"mean": PerClient(), "scatter": Sum()})
