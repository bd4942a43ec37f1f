"""`sweep`: one method under several settings, judged on validation data alone."""

from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.metrics import METRICS, resolve_metric, task_kind
from pipelines.data.dataset import Dataset
from pipelines.data.spreadsheets import write_csv
from pipelines.experiments.trials import Trials, open_trials, outcome_of_trial, write_result
from pipelines.experiments.variants import Over, Settings, grid_of, read_over
from pipelines.federation.connection import open_dataset
from pipelines.reports.text.run import describe_options
from pipelines.training.config import parse_training_options
from tfx_artifacts.store import folders

_COLUMNS = ("validation", "bytes_down", "bytes_up", "seconds", "run", "failure")


def sweep(
    data: str | PathLike[str], out: str | PathLike[str], *, over: Over = (), **options: Any
) -> dict[str, Any]:
    """Trains each combination of `over`, such as `{"experts": [2, 5], "top_k": [1, 2]}`, and
    returns what `sweep.json` holds. `options` are `train`'s. Finished runs in `out` are reused."""
    dataset, values = open_dataset(Path(data), options), read_over(over)
    asked = parse_training_options(options)[1].metric
    metric = resolve_metric(asked, task_kind(dataset.manifest), len(dataset.classes))
    if not values:
        raise InputError("Say what to try, such as --over experts=2,5 --over top_k=1,2.")
    grid = grid_of(options, values)
    with open_trials(Path(out), "sweep") as trials:
        tried = try_each(trials, dataset, options, grid)
        with folders.new_file(trials.folder / "sweep.csv") as draft:
            rows = ([*one["settings"].values(), *map(one.get, _COLUMNS)] for one in tried)
            write_csv(draft, [*values, *_COLUMNS], rows)
        content = {"method": options["method"], "metric": metric, "trials": tried}
        return write_result(trials.folder, "sweep", {**content, "best": best_of(tried, metric)})


def try_each(
    trials: Trials,
    dataset: Dataset,
    options: Settings,
    grid: list[Settings],
    name: str = "Setting",
    *,
    rough: bool = False,
) -> list[dict[str, Any]]:
    tried = []
    for number, settings in enumerate(grid, 1):
        title = f"{name} {number} of {len(grid)}: {describe_options(settings)}"
        with outcome_of_trial() as outcome:
            outcome.update(trials.validated(title, dataset, {**options, **settings}, rough=rough))
        tried.append({"settings": settings, **outcome})
    if all("failure" in one for one in tried):
        raise InputError(tried[0]["failure"])
    return tried


def best_of(tried: list[dict[str, Any]], metric: str) -> dict[str, Any]:
    """Returns the trial with the best validation score. Of equals, that with the least traffic."""

    def rank(trial: dict[str, Any]) -> tuple[float, int]:
        return METRICS[metric].sign * trial["validation"], -trial["bytes_down"] - trial["bytes_up"]

    return max((one for one in tried if "failure" not in one), key=rank)
