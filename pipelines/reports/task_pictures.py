"""The pictures that a task draws itself, such as survival curves and masks."""

from collections.abc import Iterator

import numpy as np

from keras_models.tasks.base import Sample
from keras_models.tasks.registry import stored_task
from pipelines.reports.charts import FinishedRun, new_axes
from pipelines.reports.documents import Picture
from pipelines.runs.run import SAMPLE
from tfx_artifacts.store import arrays


def task_pictures(run: FinishedRun) -> Iterator[Picture]:
    scores = run.scores("global_test") or run.scores(run.summary["protocol"])
    for axes, caption in stored_task(run.manifest).pictures(scores, _sample(run), new_axes):
        yield Picture(axes.figure, caption)


def _sample(run: FinishedRun) -> Sample | None:
    """Joins the predictions that the run kept with their rows, if its dataset is still there."""
    path = run.path / f"{SAMPLE}.npz"
    if not (path.exists() and (dataset := run.dataset_if_there())):
        return None
    stored = arrays.load_named(path)
    numbers, sizes = np.unique(clients := stored.pop("clients"), return_counts=True)
    are_unseen = dataset.clients[numbers[0]]["role"] == "unseen"
    inputs, targets = [], []
    for number, size in zip(numbers.tolist(), sizes.tolist(), strict=True):
        rows = dataset.read(number, share="main" if are_unseen else "test")
        inputs.append({name: cells[:size].copy() for name, cells in rows.inputs.items()})
        targets.append(rows.labels[:size].copy())
    return Sample(
        "of clients that never trained" if are_unseen else "from training clients' test shares",
        [dataset.clients[number]["id"] for number in clients],
        {name: np.concatenate([part[name] for part in inputs]) for name in inputs[0]},
        np.concatenate(targets),
        {name.partition("/")[2]: values for name, values in stored.items()},
    )
