"""TAKFL as a `Method`, for the training driver."""

import dataclasses
import logging
from typing import ClassVar

from keras_models.base.errors import InputError
from keras_models.tasks.metrics import CLASSIFICATION
from tff_algos.methods.takfl.options import TakflOptions
from tff_algos.methods.takfl.process import TakflProcess
from tff_algos.templates.distillation.method import PrototypeMethod, RosterOptions
from tff_algos.templates.distillation.process import PrototypeConfig
from tff_algos.templates.setting import RunRequest

_log = logging.getLogger("fedweave")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options(TakflOptions, RosterOptions):
    pass


class Takfl(PrototypeMethod[_Options]):
    options_class = _Options
    presets: ClassVar = {
        "paper": {
            "optimizer": "adam",
            "learning_rate": 0.001,
            "local_epochs": 20,
            "batch_size": 64,
            "distill_epochs": 5,
            "distill_learning_rate": 1e-5,
            "self_weight": 0.01,
            "distill_scale": "full",
        }
    }

    @classmethod
    def resolve_options(cls, options: _Options, request: RunRequest) -> _Options:
        options = super().resolve_options(options, request)
        if (
            options.distill_epochs
            and options.lambdas == ("search",)
            and "validation" not in request.population.pools
        ):
            if request.population.task != CLASSIFICATION:
                raise InputError(
                    "Searching λ needs validation rows at the server, and this dataset has none. "
                    "Give it some with --server_data FILE, or give --lambdas as numbers."
                )
            _log.warning("The server has no labelled rows to search λ on, so AdaMerging learns it.")
            return dataclasses.replace(options, lambdas=("adamerging",))
        return options

    def build_from(self, settings: PrototypeConfig) -> TakflProcess:
        return TakflProcess(settings, self.options)
