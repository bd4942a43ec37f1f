"""What `compare` tries when it is given no methods, and how much work each candidate gets."""

import math

from keras_models.base.errors import InputError
from keras_models.tasks.registry import METRICS, stored_task
from pipelines.data.dataset import Dataset
from pipelines.experiments.results import VALIDATION, Results
from pipelines.experiments.variants import Settings
from pipelines.experiments.verdict import rivals, small_gap
from pipelines.options.registry import ALONE
from pipelines.reports.text.figures import gap
from pipelines.training.config import RunConfig, option_names

RATES = 3  # learning rates that each candidate tries
LINEAR = "fedavg+model=linear"
_ROUNDS, _MAX_PASSES = (20, 200), 50  # a run's range of rounds, and its passes over the data
_ROWS_IN_A_RUN, _ROWS_IN_A_TRIAL = 500_000, 80_000  # rows trained on, over all rounds
_REPEATS, _ROWS_IN_ALL_REPEATS = (3, 10), 30_000
_CLIENTS_TO_ROUTE, _CLIENTS_TO_JUDGE = 10, 3
_HOPELESS_STANDARD_ERRORS = 3


def candidates(
    dataset: Dataset, use: str, shared: Settings
) -> tuple[dict[str, Settings], dict[str, str]]:
    """Returns the variants that suit the data, and the reason for each that can't run."""
    plain = RunConfig.of(dataset, {**shared, "method": "fedavg"})
    linear = {"model": "linear", "init": None}
    alone, task = {"method": ALONE, "adapt": False}, stored_task(dataset.manifest)
    adapt = task.has_classes
    variants: dict[str, Settings] = {
        LINEAR: {"method": "fedavg", **linear},
        "fedavg": {"method": "fedavg"},
        f"{ALONE}+model=linear": {**alone, **linear},
        ALONE: alone,
    }
    if plain.model == "linear":
        del variants["fedavg"], variants[ALONE]
    if adapt and not plain.local.adapt:
        variants["fedavg+adapt"] = {"method": "fedavg", "adapt": True}
    if len(plain.population.ids) >= _CLIENTS_TO_ROUTE:
        variants["ddome" + "+adapt" * adapt] = {"method": "ddome", "adapt": adapt}
    if use == "trained_clients":
        variants["finetune"] = {"method": "finetune", "adapt": False}
    refused = {}
    for name, options in variants.items():
        if task.reads_windows and options.get("model") == "linear":
            refused[name] = "A linear model does not predict next tokens."
            continue
        try:
            RunConfig.of(dataset, shared | options)
        except InputError as error:
            refused[name] = str(error)
    return {name: variants[name] for name in variants if name not in refused}, refused


def equal_work(dataset: Dataset, options: Settings) -> tuple[Settings, int]:
    """Returns the rounds and epochs that all candidates get, and the rounds of a tuning trial."""
    config = RunConfig.of(dataset, {**options, "method": "fedavg"})
    sizes, epochs = [*config.population.sizes.values()], config.local.local_epochs
    rows_per_round = max(
        epochs * sum(sizes) * min(config.train.clients_per_round / len(sizes), 1), 1
    )
    rounds = config.train.rounds
    if "rounds" not in options:
        rows = min(_ROWS_IN_A_RUN, _MAX_PASSES * sum(sizes))
        rounds = min(_within(rows / rows_per_round, _ROUNDS) // 10 * 10, rounds)
    trial = min(max(math.ceil(_ROWS_IN_A_TRIAL / rows_per_round), 5), rounds)
    return {"rounds": rounds, "local_epochs": epochs}, rounds if 2 * trial > rounds else trial


def shortened(options: Settings, rounds: int) -> Settings:
    """Returns the options of a short tuning trial, in which a method runs no trial of its own."""
    if rounds >= int(options["rounds"]):
        return options
    no_trial = {"trial_rounds": 0} if "trial_rounds" in option_names(options["method"]) else {}
    return {**options, **no_trial, "rounds": rounds}


def repeats(dataset: Dataset) -> int:
    """Returns the number of repeats. Small data gets more, as its splits are noisy and cheap."""
    return _within(_ROWS_IN_ALL_REPEATS / dataset.manifest["examples"], _REPEATS)


def hopeless(results: Results) -> dict[str, str]:
    """Finds the candidates that are far behind on validation data, and says by how much.

    The linear model and the best way to train alone are never among them: they are the baselines.
    """
    metric, names = METRICS[results.metric], [*results.summaries]
    alone = [name for name in names if results.first(name)["method"] == ALONE]
    kept = {LINEAR, *(rivals(results, alone) or [alone])[0][:1]}
    reasons = {}
    for leader, *others in rivals(results, names):
        if len(results.figures(leader, VALIDATION)[0]) < _CLIENTS_TO_JUDGE:
            continue
        for name in (other for other in others if other not in kept):
            behind = results.difference(leader, name, VALIDATION)
            least = max(_HOPELESS_STANDARD_ERRORS * behind["error"], small_gap(results, leader))
            if abs(behind["mean"]) > least:
                reasons[name] = f"on validation data, it trailed {leader} by {gap(behind, metric)}"
    return reasons


def _within(value: float, bounds: tuple[int, int]) -> int:
    return min(max(int(value), bounds[0]), bounds[1])
