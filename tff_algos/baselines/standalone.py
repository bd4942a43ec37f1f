"""Standalone: each client trains its own model, and nothing travels."""

from collections.abc import Collection
from typing import Any

from keras_models.personal.forms import Alone
from keras_models.personal.parts import Parts
from tff_algos.averaging import supervised_work
from tff_algos.personal.method import PersonalMethod
from tff_algos.personal.work import Outcome, PersonalWork
from tff_algos.visits import Visit


class LoneWork(PersonalWork):
    def train(self, model: Alone, parts: Parts, visit: Visit, held: Collection[str]) -> Outcome:
        done = supervised_work(model.network, parts["private"], visit)
        return Outcome({"private": done.weights}, done.loss, done.steps)


class Standalone(PersonalMethod):
    form, work_class = Alone, LoneWork

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        return "its clients send nothing"
