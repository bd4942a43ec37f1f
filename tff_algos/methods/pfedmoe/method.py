"""pFedMoE as a `Method`, for the training driver."""

import dataclasses
from typing import Any, ClassVar

from keras_models.base.errors import InputError
from keras_models.personalized.mixture import PersonalMixture
from tff_algos.methods.pfedmoe.client import MixtureWork
from tff_algos.methods.pfedmoe.options import PfedmoeOptions
from tff_algos.templates.personalized.method import PersonalMethod
from tff_algos.templates.personalized.options import ArchitectureOptions
from tff_algos.templates.setting import RunRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options(PfedmoeOptions, ArchitectureOptions):
    pass


class Pfedmoe(PersonalMethod[_Options]):
    options_class = _Options
    presets: ClassVar = {"paper": {"learning_rate": 0.01, "gate_start": 0.5}}
    form, work_class = PersonalMixture, MixtureWork

    def form_settings(self) -> dict[str, Any]:
        return self.options.form_settings()

    @classmethod
    def resolve_options(cls, options: _Options, request: RunRequest) -> _Options:
        if options.sharing == "none" and (flags := request.aggregation.requested_features()):
            raise InputError(
                f"pfedmoe can't take {next(iter(flags.values()))}: with --sharing none its clients "
                "send nothing. Leave it out."
            )
        return super().resolve_options(options, request)
