"""Scores exports at real sites. A site accepts no graph, so it gets the export's weights and builds
the model from its own code."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.preprocessing.encoders import Encoder
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import named_predictor
from pipelines.loading.encoder import rebuilt_encoder
from pipelines.loading.server_data import ServerData
from pipelines.options.training import RuntimeOptions
from pipelines.training import at_sites
from tff_algos import runtime
from tff_algos.analytics.evaluation import build_evaluation
from tfx_artifacts.export.saved_model import REBUILD, Export
from tfx_artifacts.store import folders


def scores_at_sites(
    dataset: Dataset,
    exports: Mapping[str, Export],
    sources: Mapping[str, Mapping[str, str]],
    metric: str,
    clients: Sequence[int],
    share: str,
) -> list[dict[str, float]]:
    """Returns each client's score under each export's name, and the trivial one under `guess`.

    `sources` maps each export's inputs to the dataset's.
    """
    described = {name: _described(own, dataset, sources[name]) for name, own in exports.items()}
    handles = [runtime.ClientHandle(number, "rows", share) for number in clients]
    scores: list[dict[str, float]] = [{} for _ in clients]
    with (
        at_sites.connected(dataset, RuntimeOptions(), None) as sites,
        runtime.using(runtime.LocalRuntime(1)),
    ):
        assert sites
        for name, own in described.items():
            loaded, predictor = exports[name].load(), named_predictor(own["predictor"])
            flat = [loaded.weights[place].numpy() for place in own["places"]]
            parameters = tf.nest.pack_sequence_as(predictor.parameter_spec, flat)
            server = ServerData(dataset, _encoder(own, loaded), 0)
            evaluate = build_evaluation(predictor, server.label_counts(), zero_shot=True)
            with runtime.serving(sites.open(server, own["options"]), None):
                answers, _ = evaluate(parameters, handles)
            for found, answer in zip(scores, answers, strict=True):
                if answer is None:
                    raise InputError("A site gave no valid score, so nothing can be judged.")
                found[name], found["guess"] = (
                    float(answer[who][metric]) for who in ("model", "trivial")
                )
    return scores


def _described(export: Export, dataset: Dataset, sources: Mapping[str, str]) -> dict[str, Any]:
    if not (export.path / REBUILD).exists():
        raise InputError(
            f"Sites run no SavedModel, and can't build {export.path} themselves. They can judge "
            "only a model that was trained on sites, and exported without --slim or --threshold."
        )
    own = folders.read_json(export.path / REBUILD)
    if export.manifest["classes"] != dataset.classes or len(sources) < len(own["features"]):
        raise InputError(
            f"The sites no longer have the classes and columns of {export.path}, so they can't "
            "judge it."
        )
    return {**own, "features": [{**f, "input": sources[f["input"]]} for f in own["features"]]}


def _encoder(described: dict[str, Any], loaded: Any) -> Encoder:
    def load(like: Any) -> Any:
        return tf.nest.pack_sequence_as(like, [one.numpy() for one in loaded.encoder_weights])

    return rebuilt_encoder(described, load)
