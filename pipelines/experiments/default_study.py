"""What `compare` tries when it is given no methods, and how much it spends on each."""

import math
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.metrics import CLASSIFICATION, METRICS, NEXT_TOKEN
from pipelines.data.dataset import Dataset
from pipelines.experiments.results import VALIDATION, Results
from pipelines.experiments.variants import Settings
from pipelines.experiments.verdict import rivals, small_gap
from pipelines.options.registry import ALONE
from pipelines.reports.text.figures import gap
from pipelines.training.config import RunConfig

RATES = 3  # learning rates that each candidate tries
LINEAR = "fedavg+model=linear"
_ROUNDS, _PASSES = (20, 200), 50
_ROWS_IN_A_RUN, _ROWS_IN_A_TRIAL = 500_000, 80_000
_REPEATS, _ROWS_IN_ALL_REPEATS = (3, 10), 30_000
_CLIENTS_TO_ROUTE, _CLIENTS_TO_JUDGE = 10, 3
_HOPELESS_IN_ERRORS = 3


def candidates(
    dataset: Dataset, use: str, shared: Settings
) -> tuple[dict[str, Settings], dict[str, str]]:
    """Returns the variants that suit the data, and why any other can't run with these options."""
    plain = RunConfig.of(dataset, {**shared, "method": "fedavg"})
    linear = {"model": "linear", "init": None}
    alone, adapt = {"method": ALONE, "adapt": False}, plain.population.task == CLASSIFICATION
    found: dict[str, Settings] = {
        LINEAR: {"method": "fedavg", **linear},
        "fedavg": {"method": "fedavg"},
        f"{ALONE}+model=linear": {**alone, **linear},
        ALONE: alone,
    }
    if plain.model == "linear":
        del found["fedavg"], found[ALONE]
    if adapt and not plain.local.adapt:
        found["fedavg+adapt"] = {"method": "fedavg", "adapt": True}
    if len(plain.population.ids) >= _CLIENTS_TO_ROUTE:
        found["ddome" + "+adapt" * adapt] = {"method": "ddome", "adapt": adapt}
    if use == "trained_clients":
        found["finetune"] = {"method": "finetune", "adapt": False}
    refused = {}
    for name, own in found.items():
        if plain.population.task == NEXT_TOKEN and own.get("model") == "linear":
            refused[name] = "A linear model does not predict next tokens."
            continue
        try:
            RunConfig.of(dataset, {**shared, **own})
        except InputError as error:
            refused[name] = str(error)
    return {name: own for name, own in found.items() if name not in refused}, refused


def equal_work(dataset: Dataset, options: Settings) -> tuple[Settings, int]:
    """Returns the rounds and epochs that all candidates get, and the rounds of a tuning trial."""
    config = RunConfig.of(dataset, {**options, "method": "fedavg"})
    sizes, epochs = [*config.population.sizes.values()], config.local.local_epochs
    a_round = max(epochs * sum(sizes) * min(config.train.clients_per_round / len(sizes), 1), 1)
    rounds = config.train.rounds
    if "rounds" not in options:
        rows = min(_ROWS_IN_A_RUN, _PASSES * sum(sizes))
        rounds = min(_within(rows / a_round, _ROUNDS) // 10 * 10, rounds)
    trial = min(max(math.ceil(_ROWS_IN_A_TRIAL / a_round), 5), rounds)
    return {"rounds": rounds, "local_epochs": epochs}, rounds if 2 * trial > rounds else trial


def shortened(options: Settings, rounds: int) -> Settings:
    """Returns the options of a tuning trial, in which DDOME runs no trial of its own."""
    if rounds >= int(options["rounds"]):
        return options
    own = {"trial_rounds": 0} if options["method"] == "ddome" else {}
    return {**options, **own, "rounds": rounds}


def repeats(dataset: Dataset) -> int:
    """Small data has noisy splits, and cheap ones."""
    return _within(_ROWS_IN_ALL_REPEATS / dataset.manifest["examples"], _REPEATS)


def hopeless(results: Results) -> dict[str, str]:
    """Finds the candidates that are far behind on validation data, and says by how much. The two
    yardsticks stay: the linear model, and the best way to train alone."""
    metric, names = METRICS[results.metric], [*results.summaries]
    alone = [name for name in names if results.first(name)["method"] == ALONE]
    kept = {LINEAR, *(rivals(results, alone) or [alone])[0][:1]}
    found = {}
    for leader, *others in rivals(results, names):
        if len(results.figures(leader, VALIDATION)[0]) < _CLIENTS_TO_JUDGE:
            continue
        for name in (other for other in others if other not in kept):
            behind: dict[str, Any] = results.difference(leader, name, VALIDATION)
            least = max(_HOPELESS_IN_ERRORS * behind["error"], small_gap(results, leader))
            if abs(behind["mean"]) > least:
                found[name] = f"it was behind {leader} by {gap(behind, metric)} on validation data"
    return found


def _within(value: float, bounds: tuple[int, int]) -> int:
    return min(max(int(value), bounds[0]), bounds[1])
