"""Which client has which architecture, and what a training driver needs to know of them."""

import dataclasses
import functools
import itertools
from typing import Any, ClassVar

from keras_models.architectures.names import check_name, larger_models
from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import Options
from keras_models.core.network import Network
from keras_models.personalized.parts import PersonalModel, PersonalModels
from tff_algos.options.local import LocalOptions
from tff_algos.templates.method import Population, StatefulMethod
from tff_algos.templates.personalized.client import PersonalWork
from tff_algos.templates.personalized.options import ArchitectureOptions
from tff_algos.templates.personalized.process import PersonalProcess


class PersonalMethod(StatefulMethod):
    """A subclass names its model's `form` and its `work_class`."""

    options_class: ClassVar[type[Options]] = ArchitectureOptions
    protocol = "own_test"
    defaults: ClassVar[dict[str, Any]] = {"rounds": 100, "local_epochs": 5}
    form: ClassVar[Any]
    work_class: ClassVar[type[PersonalWork]]
    process: PersonalProcess

    @classmethod
    def default_model(cls, population: Population) -> str:
        return "cnn-16-32-128-128" if population.images else "mlp-64-64"

    @classmethod
    def settle(cls, options: Any, population: Population, local: LocalOptions, model: str) -> Any:
        if local.adapt:
            raise InputError("A personal model learns its client's label mix. Leave out --adapt.")
        if hasattr(options, "architectures") and all("=" in one for one in options.architectures):
            named = len(options.architectures) >= len(population.ids)
            usual = [] if named else larger_models(model)[-len(population.ids) :]
            options = dataclasses.replace(options, architectures=(*usual, *options.architectures))
        _deal(cls._listed(options, model), population)
        return options

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        return None

    @classmethod
    def models(cls, options: Any, model: str) -> list[str]:
        return [*dict.fromkeys([*_names(cls._listed(options, model)), model])]

    @staticmethod
    def _listed(options: Any, model: str) -> tuple[str, ...]:
        return getattr(options, "architectures", (model,))

    def form_settings(self) -> dict[str, Any]:
        return {}

    def build(self) -> PersonalProcess:
        setting = self.setting
        shared = Network(setting.start_model())
        members: list[PersonalModel] = [
            self.form(
                Network(setting.start_model(name)),
                shared,
                setting.training.seed,
                **self.form_settings(),
            )
            for name in self._architectures
        ]
        work = self.work_class(self.options)
        return PersonalProcess(PersonalModels(members), work, setting.training)

    def new_client_state(self, number: int) -> Any:
        return self.process.new_client_state(self._architecture_of[number])

    def predictor_spec(self) -> dict[str, Any]:
        setting = self.setting
        return {
            "kind": "personal",
            "form": self.form.form,
            "settings": self.form_settings(),
            "model": dataclasses.asdict(setting.model_spec()),
            "architectures": [dataclasses.asdict(setting.specs[n]) for n in self._architectures],
            "clients": {
                name: [number, self._architecture_of[number]]
                for number, name in setting.population.ids.items()
            },
        }

    def fixed_parameters(self) -> dict[str, Any]:
        return {"starts": self.process.models.starts}

    @functools.cached_property
    def _architectures(self) -> list[str]:
        return _names(self._listed(self.options, self.setting.model))

    @functools.cached_property
    def _architecture_of(self) -> dict[int, int]:
        dealt = _deal(self._listed(self.options, self.setting.model), self.setting.population)
        return {number: self._architectures.index(name) for number, name in dealt.items()}


def _names(listed: tuple[str, ...]) -> list[str]:
    return [*dict.fromkeys(check_name(one.rpartition("=")[2].strip()) for one in listed)]


def _deal(listed: tuple[str, ...], population: Population) -> dict[int, str]:
    numbers = {name: number for number, name in population.ids.items()}
    dealt = dict(zip(population.ids, itertools.cycle(one for one in listed if "=" not in one)))
    for client, _, model in (one.rpartition("=") for one in listed if "=" in one):
        name = check_choice("training client in --architectures:", client.strip(), numbers)
        dealt[numbers[name]] = model.strip()
    if lacking := [name for name, number in numbers.items() if number not in dealt]:
        raise InputError(f"--architectures gives {lacking[0]!r} no model. Name each client once.")
    return dealt
