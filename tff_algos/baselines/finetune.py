"""FedAvg, after which every client fine-tunes the shared model on its own rows."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, ClassVar

import tensorflow_federated as tff

from keras_models.base.options import Options, option
from keras_models.personalized.baselines import Alone, BesideShared
from keras_models.personalized.parts import Parts
from tff_algos import runtime
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult, Metrics, ServerState
from tff_algos.templates.averaging import supervised_update
from tff_algos.templates.method import Cohort
from tff_algos.templates.personal import PersonalMethod, PersonalWork, build_personalization


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuneOptions(Options):
    finetune_epochs: int = option(5, "Passes over a client's rows when it fine-tunes.", least=1)


class FinetuneWork(PersonalWork):
    def train(
        self, model: Any, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        done = supervised_update(model.shared, parts["shared"], context)
        trained = "private" if "shared" in frozen else "shared"
        return ClientResult({**parts, trained: done.weights}, done.loss, done.steps)


class Finetune(PersonalMethod[FinetuneOptions]):
    options_class = FinetuneOptions
    defaults: ClassVar = {**PersonalMethod.defaults, "validate_every": 50}
    form: ClassVar[type[Alone]] = BesideShared
    work_class = FinetuneWork

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        """Saves no client's state, since a round changes only the shared model."""
        return super().run_round(state, cohort._replace(save_state=lambda *_: None))

    def before_evaluation(self, state: Any, everyone: Any) -> None:
        cohort = everyone()
        runtime.stream(
            cohort.save_state, self._fine_tune, state.model, cohort.clients, cohort.states
        )

    def computations(self) -> dict[str, tff.Computation]:
        return {**super().computations(), "fine-tuning": self._fine_tune}

    @functools.cached_property
    def _fine_tune(self) -> tff.Computation:
        training = self.setting.training
        local = dataclasses.replace(training.local, local_epochs=self.options.finetune_epochs)
        work = self.work_class(self.options)
        return build_personalization(self.process.models, work, training._replace(local=local))
