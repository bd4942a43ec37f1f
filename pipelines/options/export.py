"""The options of `export`."""

import dataclasses

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    prototype: str | None = option(None, "The prototype to export. Default: the largest.")
    client: str | None = option(None, "The client whose personal model to export.")
    best: bool = option(False, "Export the round with the best validation score, not the last.")
    calibrate: bool = option(False, "Scale the logits by a temperature fitted on validation data.")
    threshold: str | None = option(
        None,
        "For two classes: the probability from which the second class is predicted, or a rule "
        "that chooses it on validation data, such as balanced_accuracy or recall=0.9.",
    )
    slim: str | None = option(
        None,
        "A file of one device's unlabelled rows. The export keeps only the experts and label mix "
        "that suit them, and includes a TFLite model.",
    )
    # A float, since whole-number options end at 2 GB.
    budget: float | None = option(
        None, "With --slim: the most bytes of models that the device may be sent.", least=0
    )

    def __post_init__(self) -> None:
        if isinstance(self.threshold, int | float):
            object.__setattr__(self, "threshold", str(self.threshold))
        super().__post_init__()
        if self.budget is not None and not self.slim:
            raise InputError("--budget is one device's, and so needs --slim ROWS. Pass that too.")
