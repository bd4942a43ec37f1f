"""What a training driver needs to know of TAKFL."""

import dataclasses
from typing import Any

from keras_models.base.errors import InputError
from tff_algos.methods.takfl.options import TakflOptions
from tff_algos.methods.takfl.process import TakflProcess
from tff_algos.options.local import LocalOptions
from tff_algos.templates.distillation.method import PrototypeMethod, RosterOptions
from tff_algos.templates.distillation.process import PrototypeConfig
from tff_algos.templates.method import Population


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options(TakflOptions, RosterOptions):
    pass


class Takfl(PrototypeMethod):
    options_class = _Options

    @classmethod
    def settle(cls, options: Any, population: Population, local: LocalOptions, model: str) -> Any:
        options = super().settle(options, population, local, model)
        if (
            options.distill_epochs
            and options.lambdas == ("search",)
            and "validation" not in population.pools
        ):
            raise InputError(
                "Searching λ needs validation rows at the server, and this dataset has none. "
                "Partition again with a larger --server_share, or --set lambdas=adamerging."
            )
        return options

    def build_from(self, settings: PrototypeConfig) -> TakflProcess:
        has_rows = "validation" in self.setting.population.pools
        validation = self.setting.server_rows("validation") if has_rows else None
        return TakflProcess(settings, self.options, validation, self.setting.metric)
