"""Which rows each protocol scores, and how they are predicted."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tree

from keras_models.base.errors import check_choice
from keras_models.experts.budgets import Budgets
from keras_models.personalized.parts import PersonalModels, client_state
from keras_models.predictors.adapted import Adapted, trained_spec, with_adaptation
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.gated import new_gate
from keras_models.predictors.registry import Prototypes, build_predictor
from keras_models.tasks.base import Task
from pipelines.clients.store import state_handle
from pipelines.evaluation import scores
from pipelines.evaluation.adaptation import AdaptedSnapshot, adapted_snapshot
from pipelines.evaluation.scores import Scores
from pipelines.loading.server_data import ServerData
from pipelines.runs.adaptations import Fitted
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.run import Run
from tff_algos import runtime
from tff_algos.adaptation.fitting import AdaptationFitter, FittingClients
from tff_algos.analytics import dispatch
from tff_algos.analytics.evaluation import (
    BINNED,
    build_evaluation,
    build_gated_evaluation,
    build_measurement,
    build_personal_evaluation,
)
from tff_algos.runtime import ClientHandle

Rows = dict[int, ClientHandle]  # by client
named_predictor = runtime.rebuildable(build_predictor)  # which a real site can build too
_build_fitter = runtime.rebuildable(AdaptationFitter)


class Evaluator(abc.ABC):
    parameter_spec: Parameters
    task: Task

    def __init__(self, server: ServerData) -> None:
        self._server = server
        self._dataset = server.dataset
        self._training = server.dataset.numbers("anchor", "train")
        self.clients = len(server.dataset.clients)
        self._label_counts = server.label_counts()

    @abc.abstractmethod
    def score(self, protocol: str, snapshot: Snapshot, detailed: bool = False) -> Scores:
        """`detailed` adds each client's intervals, and the sums for calibration."""

    @abc.abstractmethod
    def validate(self, snapshot: Snapshot, detailed: bool = False) -> Scores | None: ...

    def adapted(self, run: Run, snapshot: Snapshot) -> AdaptedSnapshot:
        """Returns the snapshot with what `--adapt` fits to it, and the report of that choice.
        Without this step, a snapshot is scored as if "none" had been chosen."""
        return snapshot, None

    def protocols(self) -> list[str]:
        """Lists the protocols that this dataset has rows for."""
        own = self._rows(self._training, "test")
        rows = {
            "unseen_clients": self._rows(self._dataset.numbers("unseen")),
            "own_test": own,
            "global_test": own or self._dataset.pools["global_test"]["parts"],
        }
        return [protocol for protocol, found in rows.items() if found]

    @functools.cached_property
    def validation_rows(self) -> Rows:
        held_out = self._rows(self._dataset.numbers("validation"))
        return held_out or self._rows(self._training, "validation")

    def _rows(self, numbers: list[int], share: str = "main") -> Rows:
        return {
            number: ClientHandle(number, "rows", share)
            for number in numbers
            if self._dataset.clients[number]["shares"][share]
        }

    def _by_client(self, clients: Rows, each: list[Any], sums: Any) -> Scores:
        """Leaves out the clients that are missing, and returns no scores if all are."""
        names = [self._dataset.clients[number]["id"] for number in clients]
        by_name = {name: own for name, own in zip(names, each, strict=True) if own}
        if self._dataset.sites:  # they withhold it
            sums.pop("calibration", None)
        return by_name and scores.by_client(self.task, by_name, sums, self._dataset.classes)


class SharedEvaluator(Evaluator):
    def __init__(
        self, server: ServerData, predictor: Predictor, owners: list[int] | None = None
    ) -> None:
        """`owners` are the training clients that use this model; by default all."""
        super().__init__(server)
        self.predictor, self.parameter_spec = predictor, trained_spec(predictor)
        self.own_tests = self._rows(owners or self._training, "test")
        self.task = predictor.network.task
        given = predictor, self._label_counts
        self._evaluation = functools.cache(functools.partial(build_evaluation, *given))
        self._client_evaluation: Callable[..., Any]
        self._client_evaluation = functools.partial(self._evaluation, zero_shot=True)
        # In a simulation nothing travels, and one graph for all experts is faster.
        if self._dataset.sites and dispatch.can_dispatch(predictor):
            build = functools.partial(dispatch.build_dispatched_evaluation, *given)
            self._client_evaluation = functools.cache(build)
        self._measurement = functools.cache(functools.partial(build_measurement, *given))
        self._fitter = functools.cache(_build_fitter)
        for name in Budgets(predictor.budgets).named:
            check_choice("client in --budgets:", name, [own["id"] for own in self._dataset.clients])

    def adapted(self, run: Run, snapshot: Snapshot) -> AdaptedSnapshot:
        if not isinstance(self.predictor, Adapted):
            return snapshot, None
        clients = FittingClients(
            training=[*self._rows(self._training).values()],
            validation=[*self._rows(self._dataset.numbers("validation")).values()],
            validation_shares=[*self._rows(self._training, "validation").values()],
        )

        def fit(parameters: Parameters) -> Fitted:
            fitter = self._fitter(self.predictor, run.manifest["options"]["metric"])
            return fitter.fit(parameters, clients)

        # Exact statistics would reach the export, so a private run fits only through its ledger.
        return adapted_snapshot(run, snapshot, self.predictor, None if run.ledger() else fit)

    def score(self, protocol: str, snapshot: Snapshot, detailed: bool = False) -> Scores:
        if protocol == "global_test":
            if parts := self._server.parts("global_test"):
                return self.at_server(snapshot.parameters, parts)
            shares = [*self._rows(self._training, "test").values()]
            evaluate = self._evaluation(zero_shot=False)
            ranked, states = evaluate(self._complete(snapshot.parameters), shares)
            for own in states.values() if self._dataset.sites else ():
                own.update({name: own[name] * np.nan for name in own.keys() & BINNED})
            ranked = [own for own in ranked if own]
            return scores.pooled(self.task, ranked, states, self._dataset.classes) if ranked else {}
        if protocol == "own_test":
            return self._zero_shot(snapshot, self.own_tests, detailed)
        return self._zero_shot(snapshot, self._rows(self._dataset.numbers("unseen")), detailed)

    def validate(self, snapshot: Snapshot, detailed: bool = False) -> Scores | None:
        return (
            self._zero_shot(snapshot, self.validation_rows, detailed)
            if self.validation_rows
            else None
        )

    def at_server(self, parameters: Parameters, parts: list[Any]) -> Scores:
        """Scores the server's own rows, given a loader for each part. They are no one client's, so
        each is predicted alone, as by `serving_default`."""
        measure, parameters = self._measurement(zero_shot=False), self._complete(parameters)
        found = runtime.server_map(lambda load: measure(parameters, load()), [*zip(parts)])
        ranked, each = zip(*found, strict=True)
        states = tree.map_structure(lambda *values: np.sum(values, axis=0), *each)
        return scores.pooled(self.task, ranked, states, self._dataset.classes)

    def on_training_rows(self, snapshot: Snapshot, clients: list[int] | None = None) -> Scores:
        return self._zero_shot(snapshot, self._rows(clients or self._training))

    def _zero_shot(self, snapshot: Snapshot, clients: Rows, detailed: bool = False) -> Scores:
        evaluate = self._client_evaluation(detailed=detailed)
        parameters = self._complete(snapshot.parameters)
        if not self.predictor.budgets:
            return self._by_client(clients, *evaluate(parameters, list(clients.values())))
        found, sums = dict[int, Any](), []
        for budget, numbers in self._by_budget(clients).items():
            within = parameters._replace(fixed={**parameters.fixed, "budget": np.int64(budget)})
            each, own = evaluate(within, [clients[number] for number in numbers])
            found |= dict(zip(numbers, each, strict=True))
            sums.append(own)
        total = tree.map_structure(lambda *values: np.sum(values, axis=0), *sums)
        return self._by_client(clients, [found[number] for number in clients], total)

    def _by_budget(self, clients: Rows) -> dict[int, list[int]]:
        budgets, ids = Budgets(self.predictor.budgets), [c["id"] for c in self._dataset.clients]
        by_budget: dict[int, list[int]] = {}
        for number in clients:
            by_budget.setdefault(budgets.of(number, ids[number]), []).append(number)
        return by_budget

    def _complete(self, parameters: Parameters) -> Parameters:
        if not isinstance(self.predictor, Adapted):
            return parameters
        return with_adaptation(parameters, parameters.fixed.get("adaptation", self.predictor.none))


class GatedEvaluator(SharedEvaluator):
    """Scores a client that has trained with its own gate, and any other with the server's."""

    def __init__(self, server: ServerData, predictor: Predictor, experts: int) -> None:
        super().__init__(server, predictor)
        self._untrained = new_gate(predictor.network, experts)
        self._evaluate = functools.cache(
            functools.partial(build_gated_evaluation, predictor, self._label_counts)
        )

    def _zero_shot(self, snapshot: Snapshot, clients: Rows, detailed: bool = False) -> Scores:
        parameters, states = snapshot
        gates = [state_handle(states, number) or self._untrained for number in clients]
        evaluate = self._evaluate(detailed=detailed)
        found = evaluate(self._complete(parameters), list(clients.values()), gates)
        return self._by_client(clients, *found)


class PrototypeEvaluator(Evaluator):
    """Averages over prototypes, with each one's figures under `prototypes`. Under `own_test` each
    client uses the model of its own prototype, and the mean is over clients."""

    def __init__(self, server: ServerData, predictors: Prototypes, spec: dict[str, Any]) -> None:
        super().__init__(server)
        self._each = {
            name: SharedEvaluator(server, predictor, spec["members"][name]["clients"])
            for name, predictor in predictors.items()
        }
        self.task = next(iter(predictors.values())).network.task
        models = {name: own.parameter_spec.model for name, own in self._each.items()}
        self.parameter_spec = next(iter(self._each.values())).parameter_spec._replace(model=models)

    def adapted(self, run: Run, snapshot: Snapshot) -> AdaptedSnapshot:
        found = {n: own.adapted(run, _of_prototype(snapshot, n)) for n, own in self._each.items()}
        reports = {name: report for name, (_, report) in found.items() if report}
        if not reports:
            return snapshot, None
        each = {name: found[name][0].parameters.fixed["adaptation"] for name in reports}
        fixed = {**snapshot.parameters.fixed, "adaptations": each}
        parameters = snapshot.parameters._replace(fixed=fixed)
        return snapshot._replace(parameters=parameters), {"prototypes": reports}

    def score(self, protocol: str, snapshot: Snapshot, detailed: bool = False) -> Scores:
        found = {
            name: own.score(protocol, _of_prototype(snapshot, name), detailed)
            for name, own in self._each.items()
            if protocol != "own_test" or own.own_tests
        }
        return scores.over_prototypes(self.task, found, by_client=protocol == "own_test")

    def validate(self, snapshot: Snapshot, detailed: bool = False) -> Scores | None:
        found: dict[str, Any] = {
            name: own.validate(_of_prototype(snapshot, name), detailed)
            for name, own in self._each.items()
        }
        if not self.validation_rows:
            return None
        return scores.over_prototypes(self.task, found, by_client=False)


def _of_prototype(snapshot: Snapshot, name: str) -> Snapshot:
    models, fixed = snapshot.parameters
    own = Parameters(models[name], {k: v for k, v in fixed.items() if k != "adaptations"})
    if name in fixed.get("adaptations", {}):
        own = with_adaptation(own, fixed["adaptations"][name])
    return snapshot._replace(parameters=own)


class PersonalEvaluator(Evaluator):
    """Scores each training client with its own model. A client that is held out has none."""

    def __init__(self, server: ServerData, models: PersonalModels, spec: dict[str, Any]) -> None:
        super().__init__(server)
        self.parameter_spec = Parameters(models.server_spec, {"starts": models.starts})
        self.validation_rows = self._rows(self._training, "validation")
        self.task = models.network.task
        self._architectures = dict(spec["clients"].values())
        self._evaluate = functools.cache(
            functools.partial(build_personal_evaluation, models, self._label_counts)
        )

    def protocols(self) -> list[str]:
        return [protocol for protocol in super().protocols() if protocol == "own_test"]

    def score(self, protocol: str, snapshot: Snapshot, detailed: bool = False) -> Scores:
        return self._own(snapshot, self._rows(self._training, "test"), detailed)

    def validate(self, snapshot: Snapshot, detailed: bool = False) -> Scores | None:
        return self._own(snapshot, self.validation_rows, detailed) if self.validation_rows else None

    def _own(self, snapshot: Snapshot, clients: Rows, detailed: bool) -> Scores:
        (model, fixed), states = snapshot

        indices = {number: self._architectures[number] for number in clients}
        own = [
            state_handle(states, number) or client_state(index, fixed["starts"][index])
            for number, index in indices.items()
        ]
        evaluate = self._evaluate(detailed=detailed)
        found = self._by_client(clients, *evaluate(model, list(clients.values()), own))
        return found and {**found, "untrained_clients": len(clients.keys() - states.entries.keys())}


def evaluator_for(server: ServerData, spec: dict[str, Any]) -> Evaluator:
    models = named_predictor(spec)
    if isinstance(models, Predictor):
        if "gates" in spec:
            return GatedEvaluator(server, models, spec["members"])
        return SharedEvaluator(server, models)
    if isinstance(models, PersonalModels):
        return PersonalEvaluator(server, models, spec)
    return PrototypeEvaluator(server, models, spec)
