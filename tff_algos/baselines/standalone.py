"""Standalone: each client trains its own model, and nothing travels."""

from collections.abc import Collection
from typing import Any

from keras_models.personalized.baselines import Alone
from keras_models.personalized.parts import Parts
from tff_algos.client.context import ClientContext
from tff_algos.templates.averaging import supervised_update
from tff_algos.templates.personalized.client import Outcome, PersonalWork
from tff_algos.templates.personalized.method import PersonalMethod


class LoneWork(PersonalWork):
    def train(
        self, model: Alone, parts: Parts, context: ClientContext, held: Collection[str]
    ) -> Outcome:
        done = supervised_update(model.network, parts["private"], context)
        return Outcome({"private": done.weights}, done.loss, done.steps)


class Standalone(PersonalMethod):
    form, work_class = Alone, LoneWork

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        return "its clients send nothing"
