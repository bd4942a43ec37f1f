"""`evaluate --diagnostics` measures how a model works inside, for `report` to draw."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import Weights
from pipelines.data.dataset import Dataset
from pipelines.runs.run import Run
from pipelines.training import setup
from pipelines.training.averaging import Averaged, latest
from pipelines.training.federation import Federation
from pipelines.training.setup import stored_method
from tff_algos import runtime
from tff_algos.analytics import landscape
from tff_algos.core.types import ServerState
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import PerClient
from tff_algos.templates.averaging import AveragingMethod
from tff_algos.templates.prototypes import PrototypeMethod

_CLIENTS, _ROWS_EACH = 8, 256
_POSITIONS = [step / 10 for step in range(11)]
_EMBEDDED_ROWS, _EMBEDDED_CLIENTS = 400, 40


def diagnose(run: Run, federation: Federation) -> dict[str, Any]:
    """Measures one model's loss landscape, or maps the features of each prototype."""
    config = setup.stored_config(run)
    known = issubclass(config.method_class, AveragingMethod | PrototypeMethod)
    if not known or len(config.population.ids) < 2:
        raise InputError(
            "--diagnostics needs two clients or more, and a method that only averages one model, "
            f"such as lss or fedavg, or that has prototypes. Leave it out for {run.path}."
        )
    if not (task := federation.dataset.task).predicts_whole_rows:
        raise InputError(f"--diagnostics is not for the task {task.kind}. Leave it out.")
    server, method = stored_method(config, run)
    like = method.initialize()
    stored = run.load(
        run.kept_checkpoint().state_file,
        Averaged.of(like) if config.train.average_weights else like,
    )
    state = latest(stored)._replace(model=stored.model)
    with runtime.serving(federation.clients(server, config.flat(), method), None):
        if isinstance(method, AveragingMethod):
            return _loss_landscape(method, state)
        maps = {
            name: _feature_map(network, state.model[name], server.dataset)
            for name, network in method.process.networks.items()
        }
        return {"features": {name: points for name, points in maps.items() if points}}


def _loss_landscape(method: AveragingMethod, state: ServerState) -> dict[str, Any]:
    """Measures the loss on training rows of the largest clients, so it reads no held-out row."""
    population, seed = method.setting.population, method.setting.training.seed
    largest = sorted(population.sizes, key=population.sizes.__getitem__, reverse=True)[:_CLIENTS]
    network, samples = method.process.network, _samples(largest, "main", _ROWS_EACH, seed)
    ends = method.local_models(state, [*map(method.client_handle, largest[:2])])
    losses = landscape.loss_along_line(network, ends, samples[:2], _POSITIONS)
    chord = np.interp(_POSITIONS, [0, 1], [losses[0], losses[-1]])
    return {
        "top_eigenvalue": landscape.top_eigenvalue(network, state.model, samples, seed)._asdict(),
        "line": {
            "clients": [population.ids[number] for number in largest[:2]],
            "positions": _POSITIONS,
            "losses": losses,
            "barrier": float(np.max(losses - chord)),
        },
    }


def _feature_map(network: Network, weights: Weights, dataset: Dataset) -> dict[str, Any] | None:
    """Returns a t-SNE of the features of some clients' test rows, or None if they are too few."""
    from sklearn.manifold import TSNE  # slow to import

    @tff.tensorflow.computation(network.weight_spec, network.rows_spec)
    def features(weights: Weights, rows: tuple[tf.Tensor, tf.Tensor]) -> Any:
        x = tf.function(network.infer, autograph=False)(weights, rows[0], "features")
        return {"rows": (x, rows[1])}

    tested = [*dataset.ids(("anchor", "train"), "test").values()]
    clients = np.random.default_rng(0).permutation(tested)[:_EMBEDDED_CLIENTS].tolist()
    samples = _samples(clients, "test", _EMBEDDED_ROWS // max(len(clients), 1), 0)
    query = build_query(features, {"rows": PerClient(leaves_site=False)})
    answers = query(weights, samples)["rows"]
    if sum(len(labels) for _, labels in answers) < 10:
        return None
    x, y = map(np.concatenate, zip(*answers, strict=True))
    labels = y.tolist() if network.task.has_classes else None
    points = TSNE(perplexity=min(30, len(y) / 4), init="random", random_state=0).fit_transform(x)
    return {"points": points.astype(float).round(2).tolist(), "labels": labels}


def _samples(clients: list[int], split: str, rows: int, seed: int) -> list[runtime.ClientHandle]:
    arguments = (("sample", rows), ("seed", seed))
    return [runtime.ClientHandle(number, "rows", split, arguments) for number in clients]
