"""FedAvg, after which every client fine-tunes the shared model on its own rows."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, ClassVar

from keras_models.base.options import Options, option
from keras_models.personalized.baselines import BesideShared
from keras_models.personalized.parts import Parts
from tff_algos import runtime
from tff_algos.client.context import ClientContext
from tff_algos.templates.averaging import supervised_update
from tff_algos.templates.method import Cohort
from tff_algos.templates.personalized.client import Outcome, PersonalWork
from tff_algos.templates.personalized.method import PersonalMethod
from tff_algos.templates.personalized.process import build_personalization


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuneOptions(Options):
    finetune_epochs: int = option(5, "Passes over a client's rows, after the rounds.", least=1)


class FinetuneWork(PersonalWork):
    def train(
        self, model: Any, parts: Parts, context: ClientContext, held: Collection[str]
    ) -> Outcome:
        done = supervised_update(model.shared, parts["shared"], context)
        trained = "private" if "shared" in held else "shared"
        return Outcome({**parts, trained: done.weights}, done.loss, done.steps)


class Finetune(PersonalMethod):
    options_class = FinetuneOptions
    defaults: ClassVar[dict[str, Any]] = {**PersonalMethod.defaults, "validate_every": 50}
    form, work_class = BesideShared, FinetuneWork

    def round(self, state: Any, cohort: Cohort) -> tuple[Any, dict[str, Any]]:
        return super().round(state, cohort._replace(keep=lambda *_: None))  # theirs is unchanged

    def before_evaluation(self, state: Any, everyone: Any) -> None:
        cohort = everyone()
        runtime.stream(cohort.keep, self._fine_tune, state.model, cohort.clients, cohort.states)

    @functools.cached_property
    def _fine_tune(self) -> Any:
        training = self.setting.training
        local = dataclasses.replace(training.local, local_epochs=self.options.finetune_epochs)
        work = FinetuneWork(self.options)
        return build_personalization(self.process.models, work, training._replace(local=local))
