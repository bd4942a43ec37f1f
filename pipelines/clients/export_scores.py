"""A client's part in blessing: it runs exports on its own rows, and returns only their scores.

This module needs no TFF, so that a machine that only deploys can bless.
"""

from collections.abc import Callable, Mapping

from keras_models.tasks.base import Prediction, Task
from pipelines.data.dataset import Dataset, Examples

Predict = Callable[[Examples], Prediction]


def score_client(
    dataset: Dataset,
    number: int,
    share: str,
    task: Task,
    metric: str,
    models: Mapping[str, Predict],
) -> dict[str, float]:
    """Returns the client's score under each model, or NaN where it is undefined."""
    examples = dataset.read(number, share=share)
    states = {name: task.measure(examples.labels, run(examples)) for name, run in models.items()}
    return {name: float(task.scores(state)[metric]) for name, state in states.items()}
