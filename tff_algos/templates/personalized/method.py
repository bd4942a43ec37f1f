"""The base of methods whose clients have models of their own."""

import dataclasses
import functools
import itertools
from typing import Any, ClassVar

from keras_models.architectures.names import check_name, larger_models
from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import Options
from keras_models.core.network import Network
from keras_models.personalized.parts import PersonalModel, PersonalModels
from tff_algos.options.rounds import ALL_FEATURES
from tff_algos.templates.method import ModelDescription, OptionsT, StatefulMethod
from tff_algos.templates.personalized.client import PersonalWork
from tff_algos.templates.personalized.options import ArchitectureOptions
from tff_algos.templates.personalized.process import PersonalProcess
from tff_algos.templates.setting import Population, RunRequest


class PersonalMethod(StatefulMethod[OptionsT, PersonalProcess]):
    """A subclass sets `form`, its `PersonalModel` class, and `work_class`, its client update.
    Clients' architectures differ only if its options extend `ArchitectureOptions`."""

    options_class: ClassVar[type[Options]] = ArchitectureOptions
    protocol = "own_test"
    defaults: ClassVar = {"rounds": 100, "local_epochs": 5}
    form: ClassVar[Any]
    work_class: ClassVar[type[PersonalWork]]
    features = ALL_FEATURES
    default_models = ("cnn-16-32-128-128", "mlp-64-64")

    @classmethod
    def resolve_options(cls, options: Any, request: RunRequest) -> Any:
        population, model, local, _ = request
        if local.adapt:
            raise InputError("A personal model learns its client's label mix. Leave out --adapt.")
        if hasattr(options, "architectures") and all("=" in one for one in options.architectures):
            named = len(options.architectures) >= len(population.ids)
            usual = [] if named else larger_models(model)[-len(population.ids) :]
            options = dataclasses.replace(options, architectures=(*usual, *options.architectures))
        _assign(cls._listed(options, model), population)
        return options

    @classmethod
    def model_names(cls, options: Any, model: str) -> list[str]:
        return [*dict.fromkeys([*_names(cls._listed(options, model)), model])]

    @staticmethod
    def _listed(options: Any, model: str) -> tuple[str, ...]:
        return getattr(options, "architectures", (model,))

    def form_settings(self) -> dict[str, Any]:
        """Returns the further arguments of `form`. The run stores them as JSON."""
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
        models = PersonalModels(members)
        return PersonalProcess(models, work, setting.training, None, self._architecture_of)

    def new_client_state(self, number: int) -> Any:
        return self.process.new_client_state(self._architecture_of[number])

    def describe_model(self) -> ModelDescription:
        setting = self.setting
        predictor = {
            "kind": "personal",
            "form": self.form.form,
            "settings": self.form_settings(),
            "model": dataclasses.asdict(setting.specs[setting.model]),
            "architectures": [dataclasses.asdict(setting.specs[n]) for n in self._architectures],
            "clients": {
                name: [number, self._architecture_of[number]]
                for number, name in setting.population.ids.items()
            },
        }
        fixed = {"starts": self.process.models.starts}
        return super().describe_model()._replace(predictor=predictor, fixed=fixed)

    @functools.cached_property
    def _architectures(self) -> list[str]:
        return _names(self._listed(self.options, self.setting.model))

    @functools.cached_property
    def _architecture_of(self) -> dict[int, int]:
        assigned = _assign(self._listed(self.options, self.setting.model), self.setting.population)
        return {number: self._architectures.index(name) for number, name in assigned.items()}


def _names(listed: tuple[str, ...]) -> list[str]:
    return [*dict.fromkeys(check_name(one.rpartition("=")[2].strip()) for one in listed)]


def _assign(listed: tuple[str, ...], population: Population) -> dict[int, str]:
    """Gives each client the model that is named for it, or else the next unnamed one in turn."""
    numbers = {name: number for number, name in population.ids.items()}
    assigned = dict(zip(population.ids, itertools.cycle(one for one in listed if "=" not in one)))
    for client, _, model in (one.rpartition("=") for one in listed if "=" in one):
        name = check_choice("training client in --architectures:", client.strip(), numbers)
        assigned[numbers[name]] = model.strip()
    if lacking := [name for name, number in numbers.items() if number not in assigned]:
        raise InputError(f"--architectures gives {lacking[0]!r} no model. Name each client once.")
    return assigned
