"""Methods as the driver builds them, on tiny clients."""

from types import SimpleNamespace

import numpy as np

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from pipelines.options.registry import load_method
from support import models
from tff_algos import LocalOptions, runtime
from tff_algos.client.context import RoundConfig
from tff_algos.options.rounds import AggregationOptions
from tff_algos.templates.method import Cohort
from tff_algos.templates.setting import FederatedSetting, Population, RunRequest

RATE = 0.3
DATA = [models.rows(7, 0), models.rows(12, 1), models.rows(0, 2), models.rows(1, 3)]


def build(name, *, epochs=1, clients_per_round=10, training=None, local=None, **options):
    numbers, method = range(len(DATA)), load_method(name) if isinstance(name, str) else name
    population = Population(
        anchors=[],
        ordinary=list(numbers),
        ids={n: f"c{n}" for n in numbers},
        named=False,
        label_mix=np.float32([0.5, 0.3, 0.2]),
        anchors_hold_every_label=False,
        sizes={n: len(DATA[n][1]) for n in numbers},
        tiers={},
        images=False,
        pools=(),
    )
    local = LocalOptions(learning_rate=RATE, local_epochs=epochs, **local or {})
    model = f"mlp-{models.HIDDEN}"
    resolved = method.resolve_options(
        method.options_class(**options), RunRequest(population, model, local, AggregationOptions())
    )
    specs = {
        n: ModelSpec(n, (models.WIDTH,), models.CLASSES)
        for n in method.model_names(resolved, model)
    }
    setting = FederatedSetting(
        population=population,
        model=model,
        specs=specs,
        starts={n: Network(spec.build(len(n))).get_weights() for n, spec in specs.items()},
        server_rows=None,
        metric="accuracy",
        clients_per_round=clients_per_round,
        training=RoundConfig(local, 0, **training or {}),
    )
    return method(setting, resolved)


def cohort(method, numbers, states):
    """`states` is a dict by client, which a round updates."""
    return Cohort(
        [method.client_handle(n) for n in numbers],
        [lambda n=n: states.get(n) or method.new_client_state(n) for n in numbers],
        lambda position, state: states.update({numbers[position]: state}),
    )


def run_round(method, state, numbers, states=None):
    with serving(method):
        return method.run_round(state, cohort(method, numbers, {} if states is None else states))


def serving(method):
    def load(handle):
        rows, arguments = DATA[handle.client], {"id": handle.client, **dict(handle.arguments)}
        return rows if handle.kind == "rows" else method.process.client(rows, **arguments)

    return runtime.serving(SimpleNamespace(load=load), None)


def fit(weights, number):
    x, y = DATA[number]
    return models.cross_entropy(y, models.logits(weights, x))


def descend(loss, weights, steps=1, rate=RATE):
    for _ in range(steps):
        weights = models.combine((1, weights), (-rate, models.gradient(loss, weights)))
    return weights
