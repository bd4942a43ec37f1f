"""`sweep`: one method under several settings, judged on validation data alone."""

from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.registry import stored_task
from pipelines.data.spreadsheets import write_csv
from pipelines.experiments.trials import best_of, open_trials, try_each, write_result
from pipelines.experiments.variants import Over, grid_of, read_over
from pipelines.sites.kit import open_dataset
from pipelines.training.config import parse_training_options
from tfx_artifacts.store import folders

_COLUMNS = ("validation", "bytes_down", "bytes_up", "seconds", "run", "failure")


def sweep(
    data: str | PathLike[str], out: str | PathLike[str], *, over: Over = (), **options: Any
) -> dict[str, Any]:
    """Trains one method with every combination of some options' values.

    Args:
        data: A dataset, or a coordinator's kit.
        out: The folder for the runs and the results. Finished runs in it are reused.
        over: The values to try, such as `{"experts": [2, 5], "top_k": [1, 2]}`.
        **options: Options of `train`, including `method`.

    Returns:
        The content of `sweep.json`: all `trials`, and the `best` on validation data.
    """
    dataset, folder, choices = open_dataset(Path(data), options), Path(out), read_over(over)
    metric = stored_task(dataset.manifest).resolve_metric(parse_training_options(options)[1].metric)
    if not choices:
        raise InputError("Say what to try, such as --over experts=2,5 --over top_k=1,2.")
    grid = grid_of(options, choices)
    with open_trials(folder, "sweep"):
        trials = try_each(folder, dataset, options, grid)
        with folders.new_file(folder / "sweep.csv") as draft:
            rows = ([*trial["settings"].values(), *map(trial.get, _COLUMNS)] for trial in trials)
            write_csv(draft, [*choices, *_COLUMNS], rows)
        content = {"method": options["method"], "metric": metric, "trials": trials}
        return write_result(folder, "sweep", {**content, "best": best_of(trials, metric)})
