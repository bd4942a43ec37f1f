"""pFedMoE as a `Method`, for the training driver."""

import dataclasses
from typing import Any

from keras_models.personalized.mixture import PersonalMixture
from tff_algos.methods.pfedmoe.client import MixtureWork
from tff_algos.methods.pfedmoe.options import PfedmoeOptions
from tff_algos.templates.personalized.method import PersonalMethod
from tff_algos.templates.personalized.options import ArchitectureOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options(PfedmoeOptions, ArchitectureOptions):
    pass


class Pfedmoe(PersonalMethod):
    options_class = _Options
    form, work_class = PersonalMixture, MixtureWork

    def form_settings(self) -> dict[str, Any]:
        return self.options.form_settings()

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        return "with --sharing none its clients send nothing" if options.sharing == "none" else None
