"""A run's options, checked against each other and against the dataset.

An option takes its value from the last of these that names it:

1. its field in `TrainOptions`, `LocalOptions` or the method's options
2. the method's `defaults`
3. the `--preset`
4. the defaults for fine-tuning, if a published model is trained
5. the task's defaults
6. the user, or the run that is resumed

A preset that sets the learning rate switches 4 and 5 off. The defaults of `--privacy_unit person`
replace 2 and 5.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_models.architectures.names import AS_IS, Name, check_name
from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import Options, parse_options
from keras_models.tasks.base import Task
from keras_models.tasks.registry import build_task, stored_task
from pipelines.data.dataset import SERVER_POOLS, Dataset
from pipelines.options.registry import METHODS, load_method
from pipelines.options.training import TrainOptions
from pipelines.privacy import budget
from pipelines.privacy.preprocessing import outline_of
from pipelines.privacy.view import Known, PublicDatasetView
from pipelines.runs.ledger import Account
from pipelines.training.devices import prepare_devices
from pipelines.training.initial_model import model_of
from pipelines.training.own_task import with_own_task
from pipelines.training.text_lengths import default_length
from tff_algos.client.augmentation import require_fitting
from tff_algos.options.local import LocalOptions
from tff_algos.options.person_privacy import check_person_options, person_defaults
from tff_algos.templates.method import Method
from tff_algos.templates.setting import Population, RunRequest

_PEOPLE_BEFORE_ASKING = 1000  # at each client. Only checks use the defaults that follow from it


class ParsedOptions(NamedTuple):
    """A run's options before any data has been seen."""

    method_class: type[Method]
    train: TrainOptions
    local: LocalOptions
    method_options: Options

    def flat(self) -> dict[str, Any]:
        """Returns all options in one dict."""
        return {**vars(self.train), **vars(self.local), **vars(self.method_options)}


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """All options of a run, with every default filled in."""

    method_class: type[Method]
    dataset: Dataset  # for a private run, only its public view
    population: Population
    model: str
    train: TrainOptions
    local: LocalOptions
    method_options: Options

    @classmethod
    def of(
        cls, dataset: Dataset, options: dict[str, Any], known: Known | None = None
    ) -> "RunConfig":
        """Fills in the options that the user left out, and raises if any don't fit together.

        A private run sees only what is `known` of the dataset, by default its outline. A new one
        has no noise until `with_budget` sets it.
        """
        parsed, dataset = parse_training_options(options), with_own_task(dataset, options)
        _require_supported(parsed, dataset.task, dataset)
        train, for_people = parsed.train, {}
        if train.private:
            known = known or outline_of(dataset)
            dataset = PublicDatasetView(dataset, known)
        if known and train.protects_people:
            for_people = _person_defaults(parsed.method_class, options, known)
            parsed = parse_training_options(for_people | options)
        task = stored_task(dataset.manifest)
        prepare_devices(train)  # must come before the first op, which may be the check of the loss
        population = _population(dataset, task, train)
        build_task(task.model_settings(train.loss), task.outputs).check_loss()

        # Sources 4 and 5 depend on the models, which the method names once it has its options.
        config = _resolved(parsed, task, dataset, population)
        defaults = _model_and_task_defaults(config, task, options, for_people)
        if defaults.keys() - options.keys():
            parsed = parse_training_options(defaults | options)
            config = _resolved(parsed, task, dataset, population)

        task.check_options(config.flat())
        if train.protects_people:
            check_person_options(config.flat())
        label_mix = population.label_mix.tolist()
        local = config.local.resolved(dataset.classes, label_mix, config.train.rounds)
        require_fitting(local.augment, images=population.images and len(dataset.features) == 1)
        return dataclasses.replace(config, local=local)

    def with_budget(self, dataset: Dataset, known: Known) -> "RunConfig":
        """Divides the rest of a new private run's budget between its rounds and its scores."""
        flat, adapts = self.flat(), self.local.adapt and dataset.task.has_classes
        account = budget.new_account(
            known.account, flat, at_sites=bool(dataset.sites), adapts=adapts
        )
        return dataclasses.replace(
            self,
            dataset=PublicDatasetView(dataset, known._replace(account=account)),
            train=budget.with_noise(self.train, flat, dataset, account),
        )

    @property
    def account(self) -> Account | None:
        """What a private run has been charged, or None for another."""
        return _account_of(self.dataset)

    @property
    def model_names(self) -> list[str]:
        return self.method_class.model_names(self.method_options, self.model)

    def flat(self) -> dict[str, Any]:
        """Returns all options in one dict, as a run stores them."""
        return json.loads(
            json.dumps({**vars(self.train), **vars(self.local), **vars(self.method_options)})
        )


def parse_training_options(options: dict[str, Any]) -> ParsedOptions:
    """Parses the options, and makes the checks that need no data."""
    method = _method_named(options.get("method"))
    defaults = {**method.defaults, **_preset(method, options)}
    if options.get("optimizer") not in (None, defaults.get("optimizer")):
        for name in ("learning_rate", "momentum"):  # they were meant for the method's own optimizer
            defaults.pop(name, None)
    classes = TrainOptions, LocalOptions, method.options_class
    return ParsedOptions(method, *parse_options(defaults | options, *classes))


def option_names(method: str | None) -> list[str]:
    """Lists every option that `train` takes with this method."""
    classes = TrainOptions, LocalOptions, _method_named(method).options_class
    return [field.name for options in classes for field in dataclasses.fields(options)]


def _method_named(name: str | None) -> type[Method]:
    if not name:
        raise InputError(f"Choose a method with --method: {', '.join(METHODS)}.")
    return load_method(name)


def _preset(method: type[Method], options: dict[str, Any]) -> Mapping[str, Any]:
    if not (name := options.get("preset")):
        return {}
    if not method.presets:
        raise InputError(f"{options['method']} has no presets. Leave out --preset.")
    return method.presets[check_choice("preset", name, method.presets)]


def _require_supported(parsed: ParsedOptions, task: Task, dataset: Dataset) -> None:
    """Raises if the method can't learn this task, or can't honour one of the options."""
    method, train, name = parsed.method_class, parsed.train, parsed.train.method
    for flag, reason in method.needs.items():
        if not getattr(task, flag):
            raise InputError(f"{name} is not for {task.kind}: {reason}. Choose another --method.")
    if train.protects_people and dataset.rows_overlap:
        raise InputError(
            "A series' windows overlap, so protecting one window would protect nobody. Name each "
            "series' owner with --group_column, or protect whole clients: leave out --privacy_unit."
        )
    if train.loss and not method.takes_loss:
        raise InputError(f"{name} has a loss of its own. Leave out --loss.")
    if dataset.sites and method.pools_rows:
        raise InputError(f"{name} pools the rows, which never leave real sites.")
    if not (train.private or dataset.manifest.get("is_measured", True)):
        raise InputError(
            "The sites agreed on this dataset for a private run, and gave no exact statistics. "
            "Pass their kit to `train`, or list a variant without privacy first."
        )
    if train.log_clients and method.pools_rows:
        raise InputError(f"{name} trains no client. Leave out --log_clients.")
    if train.public_data and not method.takes_public_data:
        raise InputError(f"{name} does not distil. Leave out --public_data.")
    for feature, flag in train.requested_features().items():
        if feature not in method.features:
            raise InputError(f"{name} can't take {flag}: {method.limitation}. Leave it out.")


def _resolved(
    parsed: ParsedOptions, task: Task, dataset: Dataset, population: Population
) -> RunConfig:
    """Fills in what depends on the data: the metric, the model, the noise, and the method's own."""
    method, train, local, method_options = parsed
    default_model = task.default_model or method.default_models[0 if population.images else 1]
    if reads_signals(dataset) and not (task.default_model or train.encoder):
        default_model = "conv1d"
    if dataset.features[0]["type"] == "array":
        if train.pixels not in (None, "centred"):
            raise InputError("--pixels is for images, and arrays are standardised. Leave it out.")
        train = dataclasses.replace(train, pixels="centred")  # which leaves them as they are
    model = check_name(train.model or (model_of(train.init) if train.init else default_model))
    train = dataclasses.replace(train, metric=task.resolve_metric(train.metric), model=model)
    train = dataclasses.replace(
        train, max_tokens=train.max_tokens or default_length(dataset, train)
    )
    if train.private:
        train = budget.checked(train, dataset)
    request = RunRequest(population, model, local, train)
    method_options = method.resolve_options(method_options, request)
    return RunConfig(method, dataset, population, model, train, local, method_options)


def reads_signals(dataset: Dataset) -> bool:
    """Says whether a row is an array of time × channels."""
    return len(dataset.features[0].get("shape", ())) == 2


def _person_defaults(method: type[Method], options: dict[str, Any], known: Known) -> dict[str, Any]:
    people = known.account.people or [_PEOPLE_BEFORE_ASKING] * known.account.clients
    defaults = person_defaults(options, people)
    return {name: defaults[name] for name in defaults.keys() - _preset(method, options).keys()}


def _model_and_task_defaults(
    config: RunConfig, task: Task, options: dict[str, Any], for_people: dict[str, Any]
) -> dict[str, Any]:
    method, local = config.method_class, config.local
    if "learning_rate" in _preset(method, options):
        return for_people
    models = [Name.parse(name) for name in config.model_names if not name.startswith(AS_IS)]
    pretrained = any(model.kind == "pretrained" for model in models)
    defaults: dict[str, Any] = {}
    if pretrained:
        rate, chosen = min(model.adam_rate for model in models), {**method.defaults, **options}
        defaults = {"pretrain_steps": 100, **dict.fromkeys(method.fine_tuning_rates, rate)}
        if chosen.get("optimizer") != "sgd" and not chosen.get("momentum"):
            defaults |= {"optimizer": "adam", "learning_rate": rate}
    uses_sgd = defaults.get("optimizer", local.optimizer) == "sgd"
    sgd_rate = (local.learning_rate or 0) if uses_sgd else None
    of_task = task.training_defaults(options, pretrained=pretrained, sgd_rate=sgd_rate)
    defaults = {**of_task, **for_people, **defaults} if for_people else defaults | of_task
    known = option_names(config.train.method)
    return {name: value for name, value in defaults.items() if name in known}


def _account_of(dataset: Dataset) -> Account | None:
    return dataset.known.account if isinstance(dataset, PublicDatasetView) else None


def _population(dataset: Dataset, task: Task, options: TrainOptions) -> Population:
    anchors, training = dataset.numbers("anchor"), dataset.numbers("anchor", "train")
    counts = dataset.label_counts()
    if options.private:  # no client may be asked, so the scheme must tell
        complete = bool(dataset.manifest["options"]["domains"])
    elif dataset.sites:  # they counted their labels when they agreed on the dataset
        complete = dataset.manifest["anchors_hold_every_label"]
    else:
        held = (np.array(dataset.clients[number]["label_counts"]) for number in anchors)
        complete = all(of_anchor[counts > 0].all() for of_anchor in held)
    if not task.has_classes:
        counts = np.zeros(len(dataset.classes))
    clients = {number: dataset.clients[number] for number in training}
    sizes = {number: client["shares"]["main"] for number, client in clients.items()}
    people = {n: c["people"]["main"] for n, c in clients.items() if dataset.sites and "people" in c}
    if account := _account_of(dataset):  # it knows noisy sizes, or none
        sizes = dict(zip(training, account.people or [1] * len(training), strict=True))
        people = sizes if dataset.sites else {}
    pools = {name for name in SERVER_POOLS if dataset.pools[name]["examples"]}
    shape = dataset.features[0].get("shape", ())
    return Population(
        anchors=anchors,
        ordinary=dataset.numbers("train"),
        ids={number: client["id"] for number, client in clients.items()},
        named=dataset.named_clients,
        label_mix=((counts + 1) / (counts + 1).sum()).astype(np.float32),
        anchors_hold_every_label=bool(anchors) and complete,
        sizes=sizes,
        tiers={number: client["tier"] for number, client in clients.items() if "tier" in client},
        images=len(shape) == 3 and min(shape[:2]) >= 4 and not options.encoder,
        pools=pools | {"public"} if options.public_data else pools,
        task=task.kind,
        domains=dataset.manifest["options"]["domains"] or 0,
        people=people,
        clients_inside={
            n: c["clients"] for n, c in clients.items() if "clients" in c and not account
        },
        hides_sites=bool(dataset.manifest.get("hidden_sites")),
    )
