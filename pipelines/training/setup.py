"""Builds a run's method, from new initial models or from those that a run has stored."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from pipelines.loading.encoder import new_encoder, stored_encoder
from pipelines.loading.server_data import ServerData
from pipelines.runs.run import Run
from pipelines.training import continuing
from pipelines.training.config import RunConfig
from pipelines.training.devices import Devices
from pipelines.training.federation import Federation
from pipelines.training.initial_model import InitialModel, make_initial_models
from pipelines.training.planning import make_plan
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client.context import RoundConfig
from tff_algos.templates.method import Method
from tff_algos.templates.setting import FederatedSetting

ServerRows = Callable[
    [str], Any
]  # returns the encoded rows and labels of one of the server's pools


def new_method(config: RunConfig, federation: Federation) -> tuple[ServerData, Method]:
    """Builds the method of a new run: loads and pretrains its models, and lets it make its plan."""
    options, devices = config.train, Devices(config.train)
    earlier = continuing.earlier_run(vars(options))
    names = config.model_names
    encoder = stored_encoder(earlier) if earlier else new_encoder(config.dataset, names, options)
    server = ServerData(config.dataset, encoder, options.cache_megabytes)
    server_rows = _server_rows(server, options.public_data)

    def pretrain_afresh(name: str) -> InitialModel:
        without_init = dataclasses.replace(options, init=None)
        return make_initial_models([name], server, without_init, devices)[name]

    if earlier:
        starts = _stored_starts(earlier)
        starts |= {name: pretrain_afresh(name) for name in names if name not in starts}
        devices.assign(start.weights for start in starts.values())
    else:
        starts = make_initial_models(names, server, options, devices)
    setting = setting_for(config, starts, server_rows, devices.strategy)
    if earlier:
        contents = continuing.contents_of(earlier, lambda name: pretrain_afresh(name).weights)
        setting = dataclasses.replace(setting, earlier=contents)
    setting = make_plan(federation, config, server, setting)
    return server, config.method_class(setting, config.method_options)


def stored_method(config: RunConfig, run: Run) -> tuple[ServerData, Method]:
    """Builds a run's method again, from the initial models and the plan that the run stored."""
    options, devices = config.train, Devices(config.train)
    server = ServerData(config.dataset, stored_encoder(run), options.cache_megabytes)
    starts = _stored_starts(run)
    strategy = devices.assign(start.weights for start in starts.values())
    setting = setting_for(config, starts, _server_rows(server, options.public_data), strategy)
    setting = dataclasses.replace(setting, plan=run.manifest["plan"])
    return server, config.method_class(setting, config.method_options)


def setting_for(
    config: RunConfig,
    starts: dict[str, InitialModel],
    server_rows: ServerRows,
    strategy: tf.distribute.Strategy | None,
) -> FederatedSetting:
    """Returns what a method is built from, without a plan."""
    options, sizes = config.train, config.population.sizes.values()
    cohort = min(options.clients_per_round, len(sizes))
    aggregation = Aggregation(options, cohort, config.local.max_examples or max(*sizes, 1))
    training = RoundConfig(config.local, options.seed, strategy, options, aggregation)
    logged = max(config.population.ids) + 1 if options.log_clients else 0
    return FederatedSetting(
        population=config.population,
        model=config.model,
        specs={name: start.spec for name, start in starts.items()},
        starts={name: start.weights for name, start in starts.items()},
        server_rows=server_rows,
        metric=str(options.metric),
        clients_per_round=options.clients_per_round,
        training=training._replace(logged_clients=logged),
    )


def _server_rows(server: ServerData, public_data: str | None) -> ServerRows:
    """Returns a reader of the server's pools. It hides the labels of the `public` pool, and
    `--public_data` replaces that pool."""
    public = server.read_file(Path(public_data)) if public_data else None

    def read(pool: str) -> Any:
        if pool != "public":
            return server.rows(pool)
        return server.rows(pool)[0] if public is None else public, None

    return read


def _stored_starts(run: Run) -> dict[str, InitialModel]:
    specs = {name: ModelSpec.from_json(spec) for name, spec in run.manifest["models"].items()}
    like = {name: Network(spec.build()).weight_spec for name, spec in specs.items()}
    weights = run.load(run.start_file, like)
    return {name: InitialModel(spec, weights[name]) for name, spec in specs.items()}
