"""A training job: its options, settled against the dataset."""

import dataclasses
import json
from typing import Any

import numpy as np

from keras_models.names import AS_IS, Name, check_name
from keras_models.options import InputError, deal_options
from pipelines.data.dataset import SERVER_POOLS, Dataset
from pipelines.training.options import TrainOptions
from pipelines.training.registry import METHODS, load_method
from pipelines.training.start import model_of
from tff_algos.augmentation import require_fitting
from tff_algos.method import Method, Population
from tff_algos.options import LocalOptions


@dataclasses.dataclass(frozen=True)
class Job:
    """Options that are checked against each other and the data, with every default filled in."""

    method_class: type[Method]
    population: Population
    model: str
    train: TrainOptions
    local: LocalOptions
    own: Any

    @classmethod
    def of(cls, dataset: Dataset, options: dict[str, Any]) -> "Job":
        if not options.get("method"):
            raise InputError(f"Choose a method with --method: {', '.join(METHODS)}.")
        method_class = load_method(options["method"])
        defaults = dict(method_class.defaults)
        if options.get("optimizer") not in (None, defaults.get("optimizer")):
            defaults.pop("learning_rate", None)  # it was meant for the method's own optimizer
        train, local, own = deal_options(
            {**defaults, **options},
            TrainOptions,
            LocalOptions,
            method_class.options_class,
        )
        if train.metric == "auc" and len(dataset.classes) != 2:
            raise InputError(
                f"--metric auc needs two classes, not {len(dataset.classes)}. Try macro_f1."
            )
        if train.public_data and not method_class.takes_public_data:
            raise InputError(f"{train.method} does not distil. Leave out --public_data.")
        population = _population(dataset, train)
        model = check_name(
            train.model
            or (model_of(train.init) if train.init else method_class.default_model(population))
        )
        train = dataclasses.replace(train, model=model)
        local = local.settled(dataset.classes, population.label_mix.tolist(), train.rounds)
        require_fitting(local.augment, images=population.images)
        own = method_class.settle(own, population, local, model)
        names = method_class.models(own, model)
        _require_fitting_encoder(train.encoder, names)
        gentler = _fine_tuning(names, {**defaults, **options}, own)
        if gentler.keys() - options.keys():
            return cls.of(dataset, {**gentler, **options})
        return cls(method_class, population, model, train, local, own)

    def flat(self) -> dict[str, Any]:
        """As a run stores them."""
        return json.loads(json.dumps({**vars(self.train), **vars(self.local), **vars(self.own)}))


def _fine_tuning(names: list[str], given: dict[str, Any], own: Any) -> dict[str, Any]:
    """The defaults that change where a pretrained model trains."""
    trained = [Name.parse(name) for name in names if not name.startswith(AS_IS)]
    if not any(name.kind == "pretrained" for name in trained):
        return {}
    rate = min(name.adam_rate for name in trained)
    defaults: dict[str, Any] = {"pretrain_steps": 100}
    if given.get("optimizer") != "sgd" and not given.get("momentum"):
        defaults |= {"optimizer": "adam", "learning_rate": rate}
    if hasattr(own, "distill_learning_rate"):
        defaults["distill_learning_rate"] = rate
    return defaults


def _require_fitting_encoder(encoder: str | None, names: list[str]) -> None:
    if not encoder:
        return
    if Name.parse(encoder).kind == "built_in" or Name.parse(encoder).lora:
        raise InputError(
            f"--encoder is never trained, and {encoder} would have to be. Pass it to --model, or "
            "give a pretrained model without +lora."
        )
    for name in names:
        if not (own := Name.parse(name)).is_own and own.base != "mlp":
            raise InputError(
                f"With --encoder a row is a vector of features, which {name.removeprefix(AS_IS)} "
                "can't read. Use an mlp, or leave out --encoder."
            )


def _population(dataset: Dataset, options: TrainOptions) -> Population:
    counts, anchors = dataset.label_counts(), dataset.numbers("anchor")
    held = [np.array(dataset.clients[anchor]["label_counts"])[counts > 0] for anchor in anchors]
    clients = {number: dataset.clients[number] for number in dataset.numbers("anchor", "train")}
    pools = {name for name in SERVER_POOLS if dataset.pools[name]["examples"]}
    return Population(
        anchors=anchors,
        ordinary=dataset.numbers("train"),
        ids={number: client["id"] for number, client in clients.items()},
        named=bool(dataset.manifest["options"]["client_column"]),
        label_mix=((counts + 1) / (counts + 1).sum()).astype(np.float32),
        anchors_hold_every_label=bool(anchors and np.all(held)),
        sizes={number: client["examples"] for number, client in clients.items()},
        tiers={number: client["tier"] for number, client in clients.items() if "tier" in client},
        images=min(dataset.features[0].get("shape", [0])[:2]) >= 4 and not options.encoder,
        pools=pools | {"public"} if options.public_data else pools,
    )
