"""What is known of each metric without computing it. This module does not import TensorFlow."""

from typing import NamedTuple


class Metric(NamedTuple):
    title: str
    higher_is_better: bool = True
    unit: str = "%"  # "%" is for a share from 0 to 1


METRICS = {
    "accuracy": Metric("accuracy"),
    "balanced_accuracy": Metric("balanced"),
    "macro_f1": Metric("macro F1"),
    "auc": Metric("AUC"),
}
