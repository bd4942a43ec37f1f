"""Scores exports by the federated evaluation that scores runs, in a simulation or at real sites."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_models.base.errors import InputError
from pipelines.clients.local_export import LocalExport
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import named_predictor
from pipelines.evaluation.scores import coverage
from pipelines.federated import open_federation
from pipelines.loading.encoder import rebuilt_encoder
from pipelines.loading.server_data import ServerData, trivial_counts
from pipelines.options.training import RuntimeOptions
from pipelines.runs.carried import CarriedDataset, places_in
from pipelines.runs.ledger import without_privacy
from pipelines.training.federation import Federation
from tff_algos import runtime
from tff_algos.analytics.evaluation import build_evaluation
from tfx_artifacts.export.saved_model import REBUILD, Export

Sources = Mapping[str, str]  # the dataset's input for each of an export's


def score_exports(
    dataset: Dataset, exports: Sequence[tuple[Export, Sources]], clients: Sequence[int], share: str
) -> list[dict[str, Any]]:
    """Returns each export's result of `build_evaluation`, on that share of the clients' rows.

    At real sites it also has the `coverage`.
    """
    federation, answers = open_federation(dataset.path), []
    prepare = _run_locally if federation.is_simulated else _rebuild_at_sites
    if not federation.is_simulated:  # checked before waiting for the sites
        for export, sources in exports:
            _require_rebuildable(export, dataset, sources)
    handles = [runtime.ClientHandle(number, "rows", share) for number in clients]
    with federation.connected(RuntimeOptions()):
        for export, sources in exports:
            evaluate, parameters, store = prepare(federation, export, sources)
            with runtime.serving(store, None), runtime.missing_clients() as missing:
                answers.append(dict(evaluate(parameters, handles)))
            if federation.is_simulated:
                continue
            if store.rejected_answers:
                raise InputError("A site gave no valid score, so nothing can be judged.")
            parties = [dataset.clients[number] for number in clients]
            answers[-1]["coverage"] = coverage(parties, answers[-1], missing)
    return answers


def _run_locally(federation: Federation, export: Export, sources: Sources) -> tuple[Any, ...]:
    """Has simulated clients run the SavedModel itself, so that its very bytes are judged."""
    model = LocalExport(export, federation.dataset, sources)
    evaluate = build_evaluation(model, trivial_counts(federation.dataset, model.encoder))
    return evaluate, model.parameter_spec, model


def _rebuild_at_sites(federation: Federation, export: Export, sources: Sources) -> tuple[Any, ...]:
    """Sends the export's weights. A site accepts no graph, and builds the model from its code."""
    recipe, loaded = export.read_rebuild(), export.load()
    predictor, options = named_predictor(recipe["predictor"]), recipe["options"]
    weights = [loaded.weights[place].numpy() for place in recipe["places"]]
    encoder_weights = [variable.numpy() for variable in loaded.encoder_weights]
    features = [{**feature, "input": sources[feature["input"]]} for feature in recipe["features"]]
    encoder = rebuilt_encoder(
        {**recipe, "features": features},
        lambda like: tf.nest.pack_sequence_as(like, encoder_weights),
    )
    # A model that was continued has its classes in the order in which it met them.
    dataset = CarriedDataset(federation.dataset, {"features": features, "task": recipe["task"]})
    server = ServerData(dataset, encoder, 0)
    evaluate = build_evaluation(predictor, server.label_counts(), remote=True)
    parameters = tf.nest.pack_sequence_as(predictor.parameter_spec, weights)
    return evaluate, parameters, federation.clients(server, without_privacy(options))


def _require_rebuildable(export: Export, dataset: Dataset, sources: Sources) -> None:
    if not (export.path / REBUILD).exists():
        raise InputError(
            f"Sites run no SavedModel, and can't build {export.path} themselves. They can judge "
            "only a model that was trained on sites, and exported without --slim or --threshold."
        )
    manifest = export.manifest
    if -1 in places_in(manifest["classes"], dataset.classes) or len(sources) < len(
        manifest["features"]
    ):
        raise InputError(
            f"The sites no longer have the classes and columns of {export.path}, so they can't "
            "judge it."
        )
