"""A run's options, checked against each other and against the dataset."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_models.architectures.names import AS_IS, Name, check_name
from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import Options, parse_options
from keras_models.tasks.metrics import CLASSIFICATION, NEXT_TOKEN, resolve_metric, task_kind
from keras_models.tasks.registry import build_task
from pipelines.clients.label_counts import count_labels
from pipelines.data.dataset import SERVER_POOLS, Dataset
from pipelines.options.registry import METHODS, load_method
from pipelines.options.training import TrainOptions
from pipelines.privacy.budget import resolve_privacy
from pipelines.privacy.public_view import PublicDatasetView
from pipelines.training import next_token
from pipelines.training.devices import Devices
from pipelines.training.initial_model import model_of, task_settings
from tff_algos import runtime
from tff_algos.client.augmentation import require_fitting
from tff_algos.options.local import LocalOptions
from tff_algos.templates.method import Method
from tff_algos.templates.setting import Population, RunRequest


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """All options of a run, with every default filled in."""

    method_class: type[Method]
    dataset: Dataset  # of a private run, only its public view
    population: Population
    model: str
    train: TrainOptions
    local: LocalOptions
    method_options: Options

    @classmethod
    def of(cls, dataset: Dataset, options: dict[str, Any]) -> "RunConfig":
        method_class, train, local, own = parse_training_options(options)
        kind = task_kind(dataset.manifest)
        metric = resolve_metric(train.metric, kind, len(dataset.classes))
        train = dataclasses.replace(train, metric=metric)
        _require_task(kind, method_class, train, local)
        if dataset.sites and method_class.pools_rows:
            raise InputError(f"{train.method} pools the rows, which never leave real sites.")
        if train.log_clients and method_class.pools_rows:
            raise InputError(f"{train.method} trains no client. Leave out --log_clients.")
        if train.public_data and not method_class.takes_public_data:
            raise InputError(f"{train.method} does not distil. Leave out --public_data.")
        for feature, flag in train.requested_features().items():
            if feature not in method_class.features:
                reason = method_class.limitation
                raise InputError(f"{train.method} can't take {flag}: {reason}. Leave it out.")
        if train.private:
            dataset = PublicDatasetView(dataset)
            train = resolve_privacy(train, dataset, adapt=local.adapt and kind == CLASSIFICATION)
        with runtime.using(runtime.LocalRuntime(1)):
            Devices(train)  # must come before the first op, which counts the labels
            population = _population(dataset, train)
            task = build_task(task_settings(dataset, train), len(dataset.classes))
            task.check_loss()
        default = method_class.default_models[0 if population.images else 1]
        default = next_token.DEFAULT_MODEL if kind == NEXT_TOKEN else default
        model = check_name(train.model or (model_of(train.init) if train.init else default))
        train = dataclasses.replace(train, model=model)
        local = local.resolved(dataset.classes, population.label_mix.tolist(), train.rounds)
        require_fitting(local.augment, images=population.images and len(dataset.features) == 1)
        own = method_class.resolve_options(own, RunRequest(population, model, local, train))
        names = method_class.model_names(own, model)
        gentler = _fine_tuning(names, {**method_class.defaults, **options}, method_class)
        if gentler.get("optimizer", local.optimizer) == "sgd":
            gentler |= task.sgd_defaults(local.learning_rate or 0)
        if kind == NEXT_TOKEN:
            gentler |= next_token.defaults(names, options, own)
        preset = _preset(method_class, options)
        gentler = {} if "learning_rate" in preset else gentler
        if gentler.keys() - options.keys():
            return cls.of(dataset, {**gentler, **options})
        if kind == NEXT_TOKEN:
            next_token.check_options(train, local)
        return cls(method_class, dataset, population, model, train, local, own)

    @property
    def model_names(self) -> list[str]:
        """Lists the architectures that the method needs."""
        return self.method_class.model_names(self.method_options, self.model)

    def flat(self) -> dict[str, Any]:
        """Returns all options in one dict, as a run stores them."""
        return json.loads(
            json.dumps({**vars(self.train), **vars(self.local), **vars(self.method_options)})
        )


def parse_training_options(
    options: dict[str, Any],
) -> tuple[type[Method], TrainOptions, LocalOptions, Options]:
    """Parses the options, and checks them as far as that needs no data."""
    method = _method_named(options.get("method"))
    defaults = {**method.defaults, **_preset(method, options)}
    if options.get("optimizer") not in (None, defaults.get("optimizer")):
        for name in ("learning_rate", "momentum"):  # they were meant for the method's own optimizer
            defaults.pop(name, None)
    classes = TrainOptions, LocalOptions, method.options_class
    train, local, own = parse_options({**defaults, **options}, *classes)
    return method, train, local, own


def option_names(method: str | None) -> list[str]:
    classes = TrainOptions, LocalOptions, _method_named(method).options_class
    return [field.name for own in classes for field in dataclasses.fields(own)]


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


def _require_task(
    kind: str, method: type[Method], train: TrainOptions, local: LocalOptions
) -> None:
    if kind not in method.tasks:
        raise InputError(
            f"{train.method} is not for {kind}: {method.task_limitation}. Choose another --method."
        )
    if train.loss and not method.takes_loss:
        raise InputError(f"{train.method} has a loss of its own. Leave out --loss.")
    if kind != CLASSIFICATION and local.class_weights:
        raise InputError(f"--class_weights is for classes, and this task is {kind}. Leave it out.")


def _fine_tuning(names: list[str], given: dict[str, Any], method: type[Method]) -> dict[str, Any]:
    """Returns the defaults that change when a pretrained model is trained."""
    trained = [Name.parse(name) for name in names if not name.startswith(AS_IS)]
    if not any(name.kind == "pretrained" for name in trained):
        return {}
    rate = min(name.adam_rate for name in trained)
    defaults: dict[str, Any] = {"pretrain_steps": 100}
    if given.get("optimizer") != "sgd" and not given.get("momentum"):
        defaults |= {"optimizer": "adam", "learning_rate": rate}
    return defaults | dict.fromkeys(method.fine_tuning_rates, rate)


def _population(dataset: Dataset, options: TrainOptions) -> Population:
    anchors = dataset.numbers("anchor")
    if options.private:  # the server's rows and the scheme must tell, and no client
        counts, complete = dataset.label_counts(), bool(dataset.manifest["options"]["domains"])
    elif dataset.sites:
        counts, complete = dataset.label_counts(), dataset.manifest["anchors_hold_every_label"]
    else:
        counts, _ = count_labels(dataset, dataset.numbers("anchor", "train"))
        complete = bool(np.all(count_labels(dataset, anchors)[1, counts > 0] == len(anchors)))
    clients = {number: dataset.clients[number] for number in dataset.numbers("anchor", "train")}
    pools = {name for name in SERVER_POOLS if dataset.pools[name]["examples"]}
    if (kind := task_kind(dataset.manifest)) != CLASSIFICATION:
        counts = np.zeros(len(dataset.classes))
    return Population(
        anchors=anchors,
        ordinary=dataset.numbers("train"),
        ids={number: client["id"] for number, client in clients.items()},
        named=dataset.named_clients,
        label_mix=((counts + 1) / (counts + 1).sum()).astype(np.float32),
        anchors_hold_every_label=bool(anchors) and complete,
        sizes={number: client["shares"]["main"] for number, client in clients.items()},
        tiers={number: client["tier"] for number, client in clients.items() if "tier" in client},
        images=min(dataset.features[0].get("shape", [0])[:2]) >= 4 and not options.encoder,
        pools=pools | {"public"} if options.public_data else pools,
        task=kind,
        domains=dataset.manifest["options"]["domains"] or 0,
    )
