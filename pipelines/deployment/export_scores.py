"""Scores exports by the federated evaluation that scores runs, in a simulation or at real sites."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.predictors.base import Parameters, Predictor
from pipelines.clients.local_export import LocalExport
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import named_export, named_predictor
from pipelines.evaluation.scores import coverage
from pipelines.federated import open_federation
from pipelines.loading.encoder import rebuilt_encoder
from pipelines.loading.server_data import ServerData
from pipelines.options.training import RuntimeOptions
from pipelines.runs.carried import CarriedDataset, places_in
from pipelines.runs.ledger import without_privacy
from pipelines.training.config import parse_training_options
from pipelines.training.federation import Federation
from tff_algos import runtime
from tff_algos.analytics.evaluation import build_evaluation
from tfx_artifacts.export.saved_model import REBUILD, Export

Sources = Mapping[str, str]  # the dataset's input for each of an export's


class AtClients(NamedTuple):
    """An export, ready to be scored by the clients in `store`."""

    server: ServerData
    predictor: Predictor
    parameters: Parameters
    store: Any


def score_exports(
    dataset: Dataset, exports: Sequence[tuple[Export, Sources]], clients: Sequence[int], share: str
) -> list[dict[str, Any]]:
    """Returns each export's result of `build_evaluation`, on that share of the clients' rows.

    At real sites it also has the `coverage`.
    """
    federation, answers = open_federation(dataset.path), []
    remote = not federation.is_simulated
    for export, sources in exports if remote else ():  # checked before waiting for the sites
        _require_same_columns(export, dataset, sources)
    handles = [runtime.ClientHandle(number, "rows", share) for number in clients]
    with federation.connected(RuntimeOptions()):
        for export, sources in exports:
            if remote:
                model = Rebuilt(export).at_sites(federation, sources)
            else:
                model = run_locally(export, dataset, sources)
            evaluate = build_evaluation(model.predictor, model.server.label_counts(), remote=remote)
            with runtime.serving(model.store, None), runtime.missing_clients() as missing:
                answers.append(dict(evaluate(model.parameters, handles)))
            if not remote:
                continue
            if model.store.rejected_answers:
                raise InputError("A site gave no valid score, so nothing can be judged.")
            parties = [dataset.clients[number] for number in clients]
            answers[-1]["coverage"] = coverage(parties, answers[-1], missing)
    return answers


def run_locally(export: Export, dataset: Dataset, sources: Sources) -> AtClients:
    """Has simulated clients run the SavedModel itself, so that its very bytes are judged."""
    model = LocalExport(export, dataset, sources)
    encoder: Any = model.encoder  # only the constant guess of text needs one
    return AtClients(ServerData(dataset, encoder, 0), model, model.parameter_spec, model)


class Rebuilt:
    """An export's weights and description. A site accepts no graph, and builds the model itself."""

    def __init__(self, export: Export) -> None:
        require_rebuildable(export)
        self.recipe, loaded = export.read_rebuild(), export.load()
        base = named_predictor(self.recipe["predictor"])
        self._predictor = named_export(base, export.manifest["calibration"] or {})
        weights = [loaded.weights[place].numpy() for place in self.recipe["places"]]
        self.parameters: Parameters = tf.nest.pack_sequence_as(base.parameter_spec, weights)
        encoder = getattr(loaded, "encoder_weights", ())  # a language model has none
        self._encoder_weights = [variable.numpy() for variable in encoder]

    @property
    def options(self) -> dict[str, Any]:
        """Those of its run, but that the scores are exact."""
        return parse_training_options(without_privacy(self.recipe["options"])).flat()

    def at_sites(self, federation: Federation, sources: Sources) -> AtClients:
        features = [{**f, "input": sources[f["input"]]} for f in self.recipe["features"]]
        encoder = rebuilt_encoder(
            {**self.recipe, "features": features},
            lambda like: tf.nest.pack_sequence_as(like, self._encoder_weights),
        )
        # A model that was continued has its classes in the order in which it met them.
        carried = {"features": features, "task": self.recipe["task"]}
        server = ServerData(CarriedDataset(federation.dataset, carried), encoder, 0)
        store = federation.clients(server, self.options)
        return AtClients(server, self._predictor, self.parameters, store)


def require_rebuildable(export: Export) -> None:
    if not (export.path / REBUILD).exists():
        raise InputError(
            f"Sites run no SavedModel, and can't build {export.path} themselves. Export its run "
            "again, without --slim or --client. If the run was simulated, its models must be "
            "built in or published, and without --budgets."
        )


def _require_same_columns(export: Export, dataset: Dataset, sources: Sources) -> None:
    require_rebuildable(export)
    has_classes = -1 not in places_in(export.manifest["classes"], dataset.classes)
    if not has_classes or len(sources) < len(export.manifest["features"]):
        raise InputError(
            f"The sites no longer have the classes and columns of {export.path}, so they can't "
            "judge it."
        )
