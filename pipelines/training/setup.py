"""Builds a run's method from its configuration."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.base.options import option_value
from keras_models.core.network import Network
from pipelines.clients.store import ClientStore
from pipelines.loading.encoder import new_encoder, stored_encoder
from pipelines.loading.server_data import ServerData
from pipelines.runs.run import Run
from pipelines.training import at_sites, continuing, devices
from pipelines.training.config import RunConfig
from pipelines.training.initial_model import InitialModel, make_initial_models
from pipelines.training.planning import Planning
from tff_algos import runtime
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client.context import RoundConfig
from tff_algos.templates.method import Method
from tff_algos.templates.setting import FederatedSetting

_log = logging.getLogger("fedweave")


def set_up(
    config: RunConfig, run: Run | None, path: Path
) -> tuple[ServerData, Method, runtime.ClientStore]:
    """Builds the method and opens its clients. The initial models and the plan are those that
    `run` has stored, or else new ones, for a run that is yet to be made at `path`."""
    server, setting = _setting(config, run)
    store = ClientStore(
        server.dataset,
        server.encoder,
        path,
        None,
        cache_megabytes=config.train.cache_megabytes,
        cohort_size=config.train.clients_per_round,
    )

    def clients_for(method: Method | None) -> runtime.ClientStore:
        if sites := at_sites.current():
            return sites.open(server, config.flat(), method)
        return store.with_members(method.process.client) if method else store

    if not run:
        setting = Planning(config, server, clients_for).planned(setting)
    method = config.method_class(setting, config.method_options)
    return server, method, clients_for(method)


def _setting(config: RunConfig, run: Run | None) -> tuple[ServerData, FederatedSetting]:
    dataset, options = config.dataset, config.train
    placed = devices.Devices(options)
    names = config.method_class.model_names(config.method_options, config.model)
    earlier = None if run else continuing.earlier_run(vars(options))
    source = run or earlier
    encoder = stored_encoder(source) if source else new_encoder(dataset, names, options)
    server = ServerData(dataset, encoder, options.cache_megabytes)
    public = server.read_file(Path(options.public_data)) if options.public_data else None

    def server_rows(pool: str) -> Any:
        if pool == "public" and public is not None:
            return public, None
        x, y = server.rows(pool)
        return x, None if pool == "public" else y

    def new_start(name: str) -> InitialModel:
        without_init = dataclasses.replace(options, init=None)
        return make_initial_models([name], server, without_init, placed)[name]

    if source:
        stored = [name for name in names if run or name in source.manifest["models"]]
        starts = _stored_starts(source, stored, server)
        starts |= {name: new_start(name) for name in names if name not in starts}
        placed.assign(start.weights for start in starts.values())
    else:
        starts = make_initial_models(names, server, options, placed)
    setting = setting_for(config, starts, server_rows, placed.strategy)
    plan = run.manifest.get("plan", {}) if run else {}
    if earlier:
        contents = continuing.contents_of(earlier, lambda name: new_start(name).weights)
        setting = dataclasses.replace(setting, earlier=contents)
    return server, dataclasses.replace(setting, plan=plan)


def setting_for(
    config: RunConfig,
    starts: dict[str, InitialModel],
    server_rows: Callable[[str], Any],
    strategy: tf.distribute.Strategy | None,
) -> FederatedSetting:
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


def announce(config: RunConfig, method: Method) -> None:
    """Logs which devices train, and which of the method's options are not at their defaults."""
    used = " and ".join(devices.describe(method.setting.training.strategy)["devices"])
    if config.train.runtime == "ray":
        used = f"Ray, at {config.train.ray_address or 'this machine'}"
    if config.dataset.sites:
        used = ", ".join(config.dataset.sites)
    own = "; ".join(
        f"{name}={option_value(value)}"
        for name, value in vars(config.method_options).items()
        if value != getattr(type(config.method_options), name)
    )
    _log.info("Training %s%s on %s.", config.train.method, f" ({own})" if own else "", used)
    if config.train.secure_sum and not config.dataset.sites:
        _log.info("In this simulation a secure sum is the right arithmetic, not cryptography.")


def _stored_starts(run: Run, names: list[str], server: ServerData) -> dict[str, InitialModel]:
    specs = {name: server.encoder.spec_of(name, len(server.dataset.classes)) for name in names}
    specs |= {
        name: ModelSpec.from_json(own) for name, own in run.manifest.get("models", {}).items()
    }
    like = {name: Network(spec.build()).weight_spec for name, spec in specs.items()}
    weights = run.load(run.start_file, like)
    return {name: InitialModel(spec, weights[name]) for name, spec in specs.items()}
