"""What `train` tries if no method is named, and for how many rounds. It reads only sizes."""

import math
from typing import Any, NamedTuple

from keras_models.architectures.names import Name
from keras_models.preprocessing.encoders import is_table, table_values
from pipelines.data.dataset import Dataset
from pipelines.experiments.variants import Settings, config_if_valid
from pipelines.training.config import RunConfig, reads_signals

RUNGS = (1, 2, 4, 8)  # eighths of the rounds, after which the weaker candidates are dropped
_MOMENTUM, _RATE_STEP = 0.9, 3
_NARROW_TABLE = 100  # values. A wider table's encoding would cost more time than it gains
_ROWS_IN_A_ROUND, _SHARE_OF_CLIENTS, _COHORT = 800, 1 / 6, (10, 100)
_ROUNDS = (16, 400)
_ROUTING = {"preset", "experts", "top_k", "anchors", "anchor_share", "expert_models", "groups"}
_SPARSE = {"expert_models", "groups", "cached_experts"}  # whose experts can't be averaged


class Budget(NamedTuple):
    """Limits the longest run. It counts rows and not seconds, so every machine chooses alike."""

    rows: int
    passes: int


_DENSE, _COSTLY, _PRETRAINED = Budget(500_000, 100), Budget(160_000, 40), Budget(50_000, 5)


class Candidates(NamedTuple):
    """The options to try, with the likeliest first, and the rounds after which they are scored."""

    shared: Settings  # what the run adds to the user's options in any case
    settings: list[Settings]
    rungs: list[int]
    may_stop_early: bool  # whether a rung before the last may be chosen
    may_route: bool  # whether that is left to the run. The `settings` then have one expert
    notes: tuple[str, ...] = ()


def with_adapt(options: Settings, dataset: Dataset) -> Settings:
    """Adds `--adapt`, unless the task or the user's options rule it out."""
    adapted = options | {"adapt": options.get("adapt", True)}
    return adapted if dataset.task.has_classes and config_if_valid(dataset, adapted) else options


def candidates_for(dataset: Dataset, options: Settings) -> Candidates:
    """Lists the settings that differ in what the user's `options` leave open."""
    may_route = not options.keys() & _ROUTING
    models = _models(dataset, RunConfig.of(dataset, options), options)
    config = RunConfig.of(dataset, {"model": models[0]} | options)
    shared: Settings = {"clients_per_round": _cohort(config), "average_weights": True}
    if options.keys() & _SPARSE:
        del shared["average_weights"]
    config = RunConfig.of(dataset, shared | {"model": models[0]} | options)

    rounds = config.train.rounds if "rounds" in options else _rounds(config)
    step = max(rounds // RUNGS[-1], 1)
    shared["validate_every"] = step
    if has_schedule := config.local.schedule != "constant":
        shared["schedule_rounds"] = max(rounds, 1)
    rungs = [*(step * rung for rung in RUNGS[:-1] if step * rung < rounds), rounds]

    recipes, notes = _recipes(models, config, dataset), list[str]()
    if reason := dataset.task.too_few_to_choose(dataset.label_counts()):
        # Without momentum, a run is slow to overfit, so it needs nothing to stop it.
        recipes, rungs = [recipes[0] | {"server_momentum": 0.0}], [rounds]
        notes.append(f"{reason}, too few to choose by, so the run tries one cautious setting.")

    preset = config.method_class.presets.get(config.train.preset or "", {})
    distinct: list[Settings] = []
    for settings in recipes:
        settings = _without(settings | ({"experts": 1} if may_route else {}), {**preset, **options})
        if settings not in distinct and config_if_valid(dataset, shared | settings | options):
            distinct.append(settings)
    may_stop_early = not ("rounds" in options or has_schedule)
    shared = _without(shared, options)
    return Candidates(shared, distinct, rungs, may_stop_early, may_route, (*notes,))


def for_experts(dataset: Dataset, options: Settings) -> Settings:
    """Returns what a run with these options gets in addition, once its trial has chosen routing.

    Adapting works on the last hidden layer, and gains far less if each expert has its own. A
    table's experts lose nothing by sharing it, but they then part too slowly for a short trial.
    """
    config = RunConfig.of(dataset, options)
    name = Name.parse(config.model)
    has_hidden_layers = name.kind == "built_in" and name.widths
    shares_layers = is_table(dataset.features) and config.local.adapt and has_hidden_layers
    return {"trial_rounds": 0, **({"expert_layers": 1} if shares_layers else {})}


def _recipes(models: list[str], config: RunConfig, dataset: Dataset) -> list[Settings]:
    """Varies one thing at a time, around the first model with server momentum."""
    rate = config.local.learning_rate or 0.0
    lower, higher = (float(f"{rate * _RATE_STEP**power:.2g}") for power in (-1, 1))
    usual = {"model": models[0], "learning_rate": rate, "server_momentum": _MOMENTUM}
    changes: list[Settings] = [
        {},
        {"server_momentum": 0.0},
        {"learning_rate": lower},
        {"server_momentum": 0.0, "learning_rate": higher},
        *({"model": model} for model in models[1:]),
    ]
    if _budget(config) is _DENSE and dataset.task.has_classes:
        changes.append({"logit_adjustment": True})
    has_few_clients = not dataset.numbers("validation")
    if _budget(config) is _DENSE and has_few_clients and "pretrain" in config.population.pools:
        # A model keeps what it learnt by heart from the server's few rows, which costs new clients.
        usual["pretrain_steps"] = 0
        changes.append({"pretrain_steps": config.train.pretrain_steps})
    return [usual | change for change in changes]


def _models(dataset: Dataset, config: RunConfig, options: Settings) -> list[str]:
    """Lists the architectures that suit the rows, with the likeliest first."""
    if options.keys() & {"model", "init", "expert_models"} or dataset.task.default_model:
        return [config.model]
    if config.train.encoder:
        return ["table-1-256", "mlp", "linear"]
    if config.population.images:
        return ["cnn", "mlp"]
    if reads_signals(config.dataset):
        return ["filterbank", "conv1d", "mlp"]
    models = ["mlp", "linear"]
    if is_table(dataset.features):
        is_narrow = len(table_values(dataset.features)) <= _NARROW_TABLE
        models.insert(0, "table" if is_narrow else "table-1-256")
    return sorted(models, key=lambda model: model != dataset.task.likeliest_model)


def _cohort(config: RunConfig) -> int:
    """Takes more clients in a round if they are tiny or many, since momentum needs a steady mean.
    A costly model would have too few rounds left."""
    population = config.population
    if population.at_sites:
        return max(len(population.ids), config.train.clients_per_round)
    of_many = _SHARE_OF_CLIENTS * len(population.ids) if _budget(config) is _DENSE else 0
    return _within(max(_ROWS_IN_A_ROUND / _mean_rows(config), of_many), _COHORT)


def _rounds(config: RunConfig) -> int:
    """Returns the rounds of the longest run, as a multiple of the rungs."""
    sizes, budget = config.population.sizes, _budget(config)
    cohort = min(config.train.clients_per_round, len(sizes))
    per_round = config.local.local_epochs * cohort * _mean_rows(config)
    rounds = _within(min(budget.rows, budget.passes * sum(sizes.values())) / per_round, _ROUNDS)
    if config.dataset.task.reads_windows:  # a row may be a whole book, so the task sets the rounds
        rounds = config.train.rounds
    return math.ceil(rounds / RUNGS[-1]) * RUNGS[-1]


def _mean_rows(config: RunConfig) -> float:
    """Returns the rows in a typical client's epoch."""
    sizes, limit = config.population.sizes.values(), config.local.max_examples or math.inf
    return max(sum(min(size, limit) for size in sizes) / len(sizes), 1)


def _budget(config: RunConfig) -> Budget:
    name = Name.parse(config.model)
    if name.kind == "pretrained":
        return _PRETRAINED
    is_dense = name.kind == "built_in" and name.base in ("linear", "mlp", "table")
    return _DENSE if is_dense else _COSTLY


def _without(settings: Settings, given: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in given}


def _within(value: float, bounds: tuple[int, int]) -> int:
    return min(max(round(value), bounds[0]), bounds[1])
