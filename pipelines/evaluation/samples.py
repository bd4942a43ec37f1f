"""Keeps a simulated run's predictions for a few test rows, from which its report draws."""

import numpy as np

from pipelines.evaluation.protocols import Evaluator
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.run import SAMPLE, Run


def save_sample(run: Run, evaluator: Evaluator, snapshot: Snapshot) -> None:
    """Stores no row, only which ones were predicted: the first few of some clients."""
    dataset, wanted = evaluator.server.dataset, evaluator.task.sample_rows
    if not wanted or dataset.sites or run.ledger():
        return
    unseen = "unseen_clients" in evaluator.protocols()
    numbers = dataset.numbers("unseen") if unseen else dataset.numbers("anchor", "train")
    rows = dict([*evaluator.rows_of(numbers, "main" if unseen else "test").items()][:wanted])
    if not rows:
        return
    predictions = evaluator.first_predictions(snapshot, rows, -(-wanted // len(rows)))
    sizes = [len(next(iter(prediction.values()))) for prediction in predictions]
    joined = {key: np.concatenate([one[key] for one in predictions]) for key in predictions[0]}
    run.save_arrays(SAMPLE, {"clients": np.repeat([*rows], sizes), "prediction": joined})
