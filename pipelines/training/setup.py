"""From a job to its method, ready to run rounds."""

import logging
from pathlib import Path
from typing import Any

from keras_models.architectures.spec import ModelSpec
from keras_models.base.options import option_value
from keras_models.core.network import Network
from pipelines.clients.store import Feed
from pipelines.data.dataset import Dataset
from pipelines.loading.encoder import new_encoder, stored_encoder
from pipelines.runs.run import Run
from pipelines.training import devices
from pipelines.training.config import RunConfig
from pipelines.training.initial_model import InitialModel, make_initial_models
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client.context import RoundConfig
from tff_algos.templates.method import Method
from tff_algos.templates.setting import FederatedSetting

_log = logging.getLogger("fedweave")


def set_up(dataset: Dataset, config: RunConfig, run: Run | None) -> tuple[Feed, Method]:
    """With the starts that `run` has stored, or else with new ones."""
    options = config.train
    placed = devices.Devices(options)
    names = config.method_class.models(config.own, config.model)
    encoder = stored_encoder(run) if run else new_encoder(dataset, names, options)
    feed = Feed(dataset, options.cache_megabytes, options.clients_per_round, encoder)
    public = feed.read_file(Path(options.public_data)) if options.public_data else None

    def server_rows(pool: str) -> Any:
        if pool == "public" and public is not None:
            return public, None
        x, y = feed.read(*dataset.pools[pool]["parts"])
        return x, None if pool == "public" else y

    if run:
        starts = _stored_starts(run, names, feed)
        placed.assign(start.weights for start in starts.values())
    else:
        starts = make_initial_models(names, feed, options, placed)
    sizes = config.population.sizes.values()
    cohort = min(options.clients_per_round, len(sizes))
    aggregation = Aggregation(options, cohort, max(*sizes, 1))
    setting = FederatedSetting(
        population=config.population,
        model=config.model,
        specs={name: start.spec for name, start in starts.items()},
        starts={name: start.weights for name, start in starts.items()},
        server_rows=server_rows,
        client_rows=feed.read,
        metric=options.metric,
        clients_per_round=options.clients_per_round,
        training=RoundConfig(config.local, options.seed, placed.strategy, options, aggregation),
    )
    return feed, config.method_class(setting, config.own)


def announce(config: RunConfig, method: Method) -> None:
    """Says which devices train, and with which of the method's options that aren't defaults."""
    used = " and ".join(devices.describe(method.setting.training.strategy)["devices"])
    if config.train.runtime == "ray":
        used = f"Ray, at {config.train.ray_address or 'this machine'}"
    own = "; ".join(
        f"{name}={option_value(value)}"
        for name, value in vars(config.own).items()
        if value != getattr(type(config.own), name)
    )
    _log.info("Training %s%s on %s.", config.train.method, f" ({own})" if own else "", used)
    if config.train.secure_sum:
        _log.info("In this simulation a secure sum is the right arithmetic, not cryptography.")


def _stored_starts(run: Run, names: list[str], feed: Feed) -> dict[str, InitialModel]:
    specs = {name: feed.encoder.spec_of(name, len(feed.dataset.classes)) for name in names}
    specs |= {
        name: ModelSpec.from_json(own) for name, own in run.manifest.get("models", {}).items()
    }
    like = {name: Network(spec.build()).weight_spec for name, spec in specs.items()}
    weights = run.load(run.start_file, like)
    return {name: InitialModel(spec, weights[name]) for name, spec in specs.items()}
