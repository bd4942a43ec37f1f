"""Standalone: each client trains its own model, and nothing travels."""

from collections.abc import Collection

from keras_models.personalized.baselines import Alone
from keras_models.personalized.parts import Parts
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.templates.averaging import supervised_update
from tff_algos.templates.personal import ArchitectureOptions, PersonalMethod, PersonalWork


class LoneWork(PersonalWork):
    trains_in_blocks = True

    def train(
        self, model: Alone, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        done = supervised_update(model.network, parts["private"], context)
        return ClientResult({"private": done.weights}, done.loss, done.steps)


class Standalone(PersonalMethod[ArchitectureOptions]):
    form, work_class = Alone, LoneWork
    features = frozenset()
    limitation = "its clients send nothing"
