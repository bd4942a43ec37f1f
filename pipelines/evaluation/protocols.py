"""The evaluator, which decides which rows each protocol scores. It knows no predictor by name."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tree

from keras_models.predictor_registry import build_predictor
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, Predictor, RunModel, with_fixed
from keras_models.predictors.exported import Exported
from keras_models.tasks.ranking import positive_class
from pipelines.clients.store import state_handle
from pipelines.evaluation import scores
from pipelines.evaluation.scores import Scores
from pipelines.loading.server_data import ServerData
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.run import Fitted, Run, load_adaptation, save_adaptation
from tff_algos import runtime
from tff_algos.analytics import curves, evaluation
from tff_algos.analytics.adaptation import AdaptationFitter, FittingClients
from tff_algos.runtime import ClientHandle

Rows = dict[int, ClientHandle]  # by client
# A real site can build these too.
named_predictor, named_export = runtime.registered(build_predictor), runtime.registered(Exported)


@runtime.registered
def _prototype(predictor: Predictor, name: str) -> Predictor:
    """Returns a prototype's predictor as a new object, by which a site can name it."""
    return copy.copy(predictor.models(predictor.stored_spec)[name].predictor)


class Evaluator:
    """Scores a run's predictor on the clients' rows and on the server's.

    A run with prototypes gets the mean over them, with each one's figures under `prototypes`.
    For real sites the predictor must come from `named_predictor`.
    """

    def __init__(self, server: ServerData, predictor: Predictor) -> None:
        self.server, self.predictor = server, predictor
        self.task, self.parameter_spec = predictor.task, predictor.stored_spec
        self._dataset, label_counts = server.dataset, server.label_counts()
        self._remote = bool(self._dataset.sites)
        self._ids = [client["id"] for client in self._dataset.clients]
        self._training = self._dataset.numbers("anchor", "train")
        self._computation = functools.cache(
            lambda build, model, **options: build(model, label_counts, **options)
        )
        self._curves, self._label_counts = functools.cache(curves.build_curves), label_counts
        self._fitter = functools.cache(functools.partial(AdaptationFitter, remote=self._remote))
        self._prototype = functools.cache(functools.partial(_prototype, predictor))
        predictor.check_clients(self._ids)

    def protocols(self) -> list[str]:
        """Lists the protocols that this dataset has rows for, and the predictor a model for."""
        own_test = self._own_test
        rows: dict[str, Any] = {"own_test": own_test}
        if self.predictor.has_shared_model:
            unseen = self.rows_of(self._dataset.numbers("unseen"))
            global_test = own_test or self._dataset.pools["global_test"]["parts"]
            rows = {"unseen_clients": unseen, **rows, "global_test": global_test}
        return [protocol for protocol in rows if rows[protocol]]

    @functools.cached_property
    def _own_test(self) -> Rows:
        return self.rows_of(self._training, "test")

    @functools.cached_property
    def validation_rows(self) -> dict[int, Any]:
        """The validation clients' rows, or else the shares that training clients set aside."""
        held_out = self._dataset.numbers("validation") if self.predictor.has_shared_model else []
        return self.rows_of(held_out) or self.rows_of(self._training, "validation")

    def score(self, protocol: str, snapshot: Snapshot, detailed: bool = False) -> Scores:
        """Scores a snapshot under one of `protocols()`. It returns {} if no client answers.

        At real sites it always returns scores, each of which may be None, and their `coverage`.
        `detailed` adds each client's intervals and the sums for calibration, and at real sites the
        areas under the pooled curves.
        """
        if protocol == "unseen_clients":
            return self.by_client(snapshot, self.rows_of(self._dataset.numbers("unseen")), detailed)
        if protocol == "global_test":
            parts = self.server.parts("global_test")
            if parts:
                return self.at_server(snapshot.parameters, parts)
            return self.pooled(snapshot, self._own_test, detailed)
        return self.by_client(snapshot, None, detailed)

    def validate(self, snapshot: Snapshot, detailed: bool = False) -> Scores | None:
        """Scores a snapshot on the validation rows, or returns None if there are none."""
        rows = self.validation_rows
        return self.by_client(snapshot, rows, detailed) if rows else None

    def on_training_rows(self, snapshot: Snapshot, clients: list[int] | None = None) -> Scores:
        """Scores these clients, by default all that train, on the rows that they train on."""
        return self.by_client(snapshot, self.rows_of(clients or self._training), False)

    def at_server(self, parameters: Parameters, parts: Sequence[Callable[[], Any]]) -> Scores:
        """Scores the server's own rows, given a loader for each part.

        They belong to no single client, so each is predicted alone, as by `serving_default`.
        """

        def score(model: RunModel) -> Scores:
            measure = self._computation(evaluation.build_measurement, model.predictor)
            jobs = [(load,) for load in parts]
            results = runtime.server_map(lambda load: measure(model.parameters, load()), jobs)
            ranked = [result.pop("ranked") for result in results]
            sums = tree.map_structure(lambda *values: np.sum(values, axis=0), *results)
            figures = scores.pooled(self.task, {**sums, "ranked": ranked}, self._dataset.classes)
            return self._with_precision(figures)

        return self._over_models(parameters, score)

    def adapted(self, run: Run, snapshot: Snapshot) -> tuple[Snapshot, dict[str, Any] | None]:
        """Returns the snapshot with what `--adapt` fits to it, and the report of that choice.

        The fit is made once for each set of weights, and kept in the run. Without this step, a
        snapshot is scored as if "none" had been chosen.
        """
        fits: dict[str | None, Fitted] = {}
        for name, (predictor, parameters, _) in self._models(snapshot.parameters).items():
            if not (isinstance(predictor, Adapted) and predictor.needs_fitting):
                continue
            fitted = load_adaptation(run.path, parameters.model, predictor.unfitted)
            if not fitted and (fitted := self._fit(run, predictor, snapshot, parameters)):
                save_adaptation(run.path, parameters.model, fitted)
            if fitted:
                fits[name] = fitted
        if not fits:
            return snapshot, None
        reports = {name: fitted.report for name, fitted in fits.items()}
        adaptations = {name: fitted.adaptation for name, fitted in fits.items()}
        parameters = with_fixed(snapshot.parameters, adaptations=adaptations)
        return snapshot._replace(parameters=parameters), reports.get(None, {"prototypes": reports})

    def _fit(
        self, run: Run, predictor: Adapted, snapshot: Snapshot, parameters: Parameters
    ) -> Fitted | None:
        if run.ledger():  # exact statistics would reach the export of a private run
            return None
        training = self.rows_of(self._training)
        clients = FittingClients(
            training=[*training.values()],
            validation=[*self.rows_of(self._dataset.numbers("validation")).values()],
            validation_shares=[*self.rows_of(self._training, "validation").values()],
            parties=[self._dataset.clients[number] for number in training] if self._remote else (),
        )
        fitter = self._fitter(predictor, run.manifest["options"]["metric"])
        fitted = fitter.fit(parameters, clients)
        return Fitted(*fitted) if fitted else None

    def _models(self, parameters: Parameters) -> dict[str | None, RunModel]:
        """Returns the run's models, each with the adaptation that `adapted` has added for it."""
        fixed = dict(parameters.fixed)
        adaptations, models = fixed.pop("adaptations", {}), {}
        for name, model in self.predictor.models(parameters._replace(fixed=fixed)).items():
            predictor = self._prototype(name) if name else model.predictor
            fitted = {"adaptation": adaptations[name]} if name in adaptations else {}
            adapted = with_fixed(model.parameters, **fitted)
            models[name] = RunModel(predictor, adapted, model.clients)
        return models

    def _over_models(
        self, parameters: Parameters, score: Callable[[RunModel], Scores], by_client: bool = False
    ) -> Scores:
        by_name = {name: score(model) for name, model in self._models(parameters).items()}
        if None in by_name:
            return by_name[None]
        return scores.over_prototypes(self.task, by_name, by_client=by_client)

    def by_client(self, snapshot: Snapshot, asked: Rows | None, detailed: bool) -> Scores:
        """Scores each client on its rows in `asked`. Without that, each of the run's models is
        scored on the test shares of its own clients."""
        stored, saved = snapshot

        def score(model: RunModel) -> Scores:
            if (rows := asked) is None:
                rows = self.rows_of(model.clients, "test") if model.clients else self._own_test
            if not rows:
                return {}
            predictor, arguments = model.predictor, self._clients(model.predictor, snapshot, rows)
            evaluate = self._computation(
                evaluation.build_evaluation,
                predictor,
                with_state=bool(predictor.state_spec),
                detailed=detailed,
                remote=self._remote,
            )
            result, coverage = self._ask(evaluate, rows, model.parameters, *arguments)
            if self._remote and detailed and self.task.has_classes:
                query = self._curves(predictor, each_row=False, with_state=len(arguments) > 1)
                result["calibration"] = curves.calibration(query, model.parameters, *arguments)
            ids = [self._ids[number] for number in rows]
            people = self._people(rows) if detailed else None
            figures = scores.by_client(self.task, result, ids, self._dataset.classes, people)
            figures |= coverage
            if figures and not predictor.has_shared_model:
                figures["untrained_clients"] = len(rows.keys() - saved.entries.keys())
            return figures

        return self._over_models(stored, score, by_client=asked is None)

    def first_predictions(self, snapshot: Snapshot, rows: Rows, count: int) -> list[Any]:
        """Predicts each client's first `count` rows, with the last of the run's models."""
        *_, (predictor, parameters, _) = self._models(snapshot.parameters).values()
        query = evaluation.build_first_predictions(predictor, count)
        return [*query(parameters, *self._clients(predictor, snapshot, rows))["prediction"]]

    def _clients(self, predictor: Predictor, snapshot: Snapshot, rows: Rows) -> list[list[Any]]:
        """Returns a query's arguments at the clients: their rows, and any states."""
        if not predictor.state_spec:
            return [[*rows.values()]]
        stored, saved = snapshot
        state_of = functools.partial(predictor.client_state, stored)
        return [[*rows.values()], [state_of(n, self._ids[n], state_handle(saved, n)) for n in rows]]

    def _people(self, rows: Rows) -> dict[str, int]:
        """Counts the people behind each client's `rows`, where they are fewer than the rows. A
        client that is one person is left out, since its score is about that person alone."""
        counts = {}
        for number, handle in rows.items():
            client = self._dataset.clients[number]
            people, sizes = client["people"], client["shares"]
            if people[handle.split] < sizes[handle.split] and max(people.values()) > 1:
                counts[client["id"]] = people[handle.split]
        return counts

    def pooled(self, snapshot: Snapshot, rows: Rows, detailed: bool) -> Scores:
        """Scores these clients' rows as one set, each row predicted alone."""

        def score(model: RunModel) -> Scores:
            build, names = evaluation.build_pooled_evaluation, self._dataset.classes
            evaluate = self._computation(build, model.predictor, remote=self._remote)
            arguments = model.parameters, [*rows.values()]
            result, coverage = self._ask(evaluate, rows, *arguments)
            if not self._remote:
                return self._with_precision(scores.pooled(self.task, result, names))
            figures = scores.pooled_at_sites(self.task, result["states"], names) | coverage
            if detailed and self.task.has_classes and self.task.outputs == 2:
                query = self._curves(model.predictor, each_row=True, with_state=False)
                figures |= scores.by_areas(curves.pooled_areas(query, *arguments), names)
            return self._with_precision(figures)

        return self._over_models(snapshot.parameters, score)

    def _with_precision(self, figures: Scores) -> Scores:
        """Adds the area under the precision-recall curve of the class that users look for."""
        if not (by_class := figures.get("average_precision_by_class")):
            return figures
        names = self._dataset.classes
        positive = names[positive_class(names, self._label_counts.tolist())]
        return figures | {"positive_class": positive, "average_precision": by_class[positive]}

    def _ask(self, query: Callable[..., Any], rows: Rows, *arguments: Any) -> tuple[Any, Scores]:
        """Returns the query's result and, at real sites, the `coverage` of its scores."""
        if not self._remote:
            return dict(query(*arguments)), {}
        with runtime.missing_clients() as missing:
            result = dict(query(*arguments))
        parties = [self._dataset.clients[number] for number in rows]
        return result, {"coverage": scores.coverage(parties, result, missing)}

    def rows_of(self, numbers: Sequence[int], share: str = "main") -> Rows:
        """Returns that share of each of these clients that has rows in it."""
        return {
            number: ClientHandle(number, "rows", share)
            for number in numbers
            if self._dataset.clients[number]["shares"][share]
        }
