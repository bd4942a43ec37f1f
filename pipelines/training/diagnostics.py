"""`evaluate --diagnostics`: how sharp a run's model is, and how two clients' models average."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.runs.run import Run
from pipelines.training.config import RunConfig
from pipelines.training.setup import set_up
from tff_algos.analytics import landscape
from tff_algos.templates.averaging import AveragingMethod

_CLIENTS, _ROWS_EACH = 8, 256
_POSITIONS = [step / 10 for step in range(11)]


def diagnose(run: Run, dataset: Dataset) -> dict[str, Any]:
    """On training rows of the largest clients, so that it reads no held-out row."""
    config = RunConfig.of(dataset, run.manifest["options"])
    if not issubclass(config.method_class, AveragingMethod) or len(config.population.ids) < 2:
        raise InputError(
            "--diagnostics needs two clients or more, and a method that only averages one model, "
            f"such as lss or fedavg. Leave it out for {run.path}."
        )
    feed, method = set_up(dataset, config, run)
    assert isinstance(method, AveragingMethod)
    state = run.load(run.last_checkpoint().state_file, method.initialize())
    sizes, seed, network = config.population.sizes, config.train.seed, method.process.network
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_CLIENTS]

    def sample(number: int) -> landscape.Rows:
        x, y = feed.read(number)
        rows = np.random.default_rng([seed, number]).permutation(len(y))[:_ROWS_EACH]
        return tf.gather(x, rows), tf.gather(y, rows)

    rows, pair = [sample(number) for number in largest], largest[:2]
    ends = method.local_models(state, [method.client(n, *feed.read(n)) for n in pair])
    losses = landscape.loss_along_line(network, ends, rows[:2], _POSITIONS)
    chord = np.interp(_POSITIONS, [0, 1], [losses[0], losses[-1]])
    return {
        "top_eigenvalue": landscape.top_eigenvalue(network, state.model, rows, seed)._asdict(),
        "line": {
            "clients": [config.population.ids[number] for number in pair],
            "positions": _POSITIONS,
            "losses": losses,
            "barrier": float(np.max(losses - chord)),
        },
    }
