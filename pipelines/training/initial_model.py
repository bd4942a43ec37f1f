"""Loads and pretrains the models that a run starts from. All methods get the same ones."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_models.architectures.names import AS_IS, Name, is_file
from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.importing import growth, surgery
from keras_models.predictor_registry import build_predictor
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import Prototypes, SingleModel
from keras_models.preprocessing.encoders import table_values
from keras_models.tasks.registry import METRICS, stored_task
from pipelines.clients.cache import byte_cache
from pipelines.data.readers.source import canonical
from pipelines.evaluation.protocols import Evaluator
from pipelines.loading.models import for_task, load_model, own_model, with_weights_of
from pipelines.loading.server_data import ServerData
from pipelines.loading.trained_model import TrainedModel, trained_model
from pipelines.options.training import TrainOptions
from pipelines.runs.carried import places_in
from pipelines.runs.run import Run
from pipelines.training.carrying import Manifest, described_in
from pipelines.training.devices import Strategy, choose_strategy
from tff_algos.aggregators.factory import Aggregation
from tff_algos.core.tracing import key_of
from tff_algos.options.local import Compile
from tff_algos.server.pretraining import pretrain

_pretrained_before = byte_cache(100_000_000)  # the methods of a comparison share their start
_log = logging.getLogger("fedweave.training")


class InitialModel(NamedTuple):
    """An architecture, and the weights that it has before the first round."""

    spec: ModelSpec
    weights: Weights


def model_of(init: str) -> str:
    """Returns the name of the architecture that `--init` holds."""
    return init if is_file(init) else _earlier(init).spec["model"]["name"]


def rebuilt_models(
    described: dict[str, Any], load: Callable[[dict[str, Weights]], dict[str, Weights]]
) -> dict[str, InitialModel]:
    """Rebuilds the `models` of a run's manifest. `load` gets their weights' structure to fill."""
    specs = {name: ModelSpec.from_json(spec) for name, spec in described.items()}
    weights = load({name: Network(spec.build()).weight_spec for name, spec in specs.items()})
    return {name: InitialModel(spec, weights[name]) for name, spec in specs.items()}


def make_initial_models(
    names: list[str], server: ServerData, options: TrainOptions, compile: Compile
) -> tuple[dict[str, InitialModel], Strategy]:
    """Builds the named models, and pretrains those that get no weights from `--init`. It also
    returns the strategy that it chose for them."""
    if options.init and options.model not in names:
        raise InputError(
            f"--init is for --model, and {options.model} is none of this run's: {', '.join(names)}."
        )
    # All are built before any is pretrained, so that a mistake shows at once.
    inits = {name: options.init if name == options.model else None for name in names}
    built = {name: _build(name, init, server, options) for name, init in inits.items()}
    if options.model in built:
        Aggregation(options).check_statistics(built[options.model][1].weight_spec.statistics)
    strategy = choose_strategy(options, [network.weight_spec for _, network in built.values()])
    starts = {}
    for name, (spec, network) in built.items():
        if inits[name] or name.startswith(AS_IS):
            starts[name] = InitialModel(spec, network.get_weights())
        else:
            weights = _pretrained(name, network, server, options, strategy, compile)
            starts[name] = InitialModel(spec, weights)
    return starts, strategy


def _build(
    name: str, init: str | None, server: ServerData, options: TrainOptions
) -> tuple[ModelSpec, Network]:
    """Builds one model. With `init` it takes the weights of that file or run."""
    spec = server.encoder.spec_of(name, len(server.dataset.classes))
    spec = for_task(spec, server.dataset.task.model_settings(options.loss))
    if not init:
        spec, model = load_model(spec, options)
        return spec, Network(model)
    before = described_in(init)
    inputs, outputs = _places(before, server) if before else ([], [])
    if is_file(init):
        if before and outputs and not set(outputs) >= set(range(len(before["classes"]))):
            outputs = [-1] * len(outputs)  # a file's head can be replaced, but not cut down
        if inputs or max(outputs, default=-1) >= 0:
            raise _ungrowable(init, "Pass the run that it was exported from")
        in_file = dataclasses.replace(spec, name=init)
        source, source_spec = own_model(Name.parse(init), in_file, options)
    else:
        earlier = _earlier(init)
        earlier.predictor.network.set_weights(earlier.parameters.model)
        source = earlier.predictor.network.model
        source_spec = ModelSpec.from_json(earlier.spec["model"])
        kept = outputs if max(outputs, default=-1) >= 0 else []
        if inputs or kept:
            source, source_spec = _grown(source, source_spec, spec, inputs, kept, options)
    if outputs and max(outputs) < 0 and source.outputs[0].shape[1:] == (len(outputs),):
        _log.info("%s predicts something else, so it gets a new head.", init)
        source = surgery.replace_head(source, server.dataset.task, options.seed)
    config = (source_spec if source_spec.name == name else load_model(spec, options)[0]).config
    spec = dataclasses.replace(spec, config=config, pixels=source_spec.pixels)
    return spec, Network(with_weights_of(source, spec, options.seed, init))


def _earlier(path: str) -> TrainedModel:
    """Returns the model of the run that `--init` names."""
    run = Run(Path(path))
    predictor = build_predictor(run.manifest["predictor"]).unadapted
    if predictor.experts == 1:
        routed = trained_model(run)
        parameters = routed.parameters._replace(model=routed.parameters.model.expert(0))
        return dataclasses.replace(routed, parameters=parameters)
    if type(predictor) not in (SingleModel, Prototypes):
        raise InputError(
            f"--init needs a run with one model, and {path} is of "
            f"{run.manifest['options']['method']}. Pass one such as fedavg's, or a .keras file."
        )
    return trained_model(run)


def _places(before: Manifest, server: ServerData) -> tuple[list[int], list[int]]:
    """Finds each of the table's values and each output in the model that `before` describes, or
    gives -1. A list is empty if nothing has changed."""
    old, new = (
        table_values(features) for features in (before["features"], server.dataset.features)
    )
    known = {(canonical(column), part): place for place, (column, part) in enumerate(old)}
    inputs = [known.get((canonical(column), part), -1) for column, part in new]
    task, earlier = server.dataset.task, stored_task(before)
    outputs = places_in(earlier.names if earlier.kind == task.kind else [], task.names)
    return (
        [] if inputs == list(range(len(old))) else inputs,
        [] if outputs == list(range(earlier.outputs)) or not task.has_labels else outputs,
    )


def _grown(
    source: keras.Model,
    old: ModelSpec,
    new: ModelSpec,
    inputs: list[int],
    outputs: list[int],
    options: TrainOptions,
) -> tuple[keras.Model, ModelSpec]:
    """Rebuilds the earlier model for the `new` spec's table and outputs, with its weights."""
    spec = dataclasses.replace(old, classes=new.classes, task=new.task) if outputs else old
    if inputs:
        spec = dataclasses.replace(spec, input_shape=new.input_shape, table_width=new.table_width)
        each = Name.parse(spec.name).values_per_column
        inputs = [-1 if place < 0 else place * each + n for place in inputs for n in range(each)]
    try:
        if Name.parse(spec.name).kind == "function":
            spec = load_model(spec, options)[0]
        growth.grow(source, target := spec.build(options.seed), inputs, outputs)
    except (growth.Ungrowable, InputError):
        raise _ungrowable(str(options.init), "Partition rows that have only the old ones") from None
    return target, spec


def _ungrowable(init: str, advice: str) -> InputError:
    return InputError(
        f"The model in {init} has a fixed shape, so it can't take this dataset's new columns, "
        f"categories, missing values or classes. {advice}, or leave out --init."
    )


def _pretrained(
    name: str,
    network: Network,
    server: ServerData,
    options: TrainOptions,
    strategy: Strategy,
    compile: Compile,
) -> Weights:
    """Pretrains, and returns the weights of the stage that scores best on the server's validation
    rows. They are cached for later runs in this process."""
    rows, steps, parsed = server.dataset.pools["pretrain"], options.pretrain_steps, Name.parse(name)
    if not rows["examples"] or not steps:
        _log.info("%s starts %s.", name, "untrained" if parsed.kind == "built_in" else "as it is")
        return network.get_weights()
    _log.info("Pretraining %s on the server's %s examples.", name, f"{rows['examples']:,}")
    x, y = server.rows("pretrain")

    def best_stage() -> Weights:
        evaluator = Evaluator(server, SingleModel(network, adapt=False))
        parts, metric = server.parts("validation"), str(options.metric)
        fixed = {"label_mix": np.full(network.classes, 1 / network.classes, np.float32)}
        best, best_score = network.get_weights(), -np.inf
        stages = pretrain(
            network,
            x,
            y,
            steps=steps,
            seed=options.seed,
            strategy=strategy,
            compile=compile,
            rate=parsed.adam_rate,
        )
        for weights in stages:
            scores = evaluator.at_server(Parameters(weights, fixed), parts) if parts else {}
            score = METRICS[metric].sign * (scores.get(metric) or 0)
            if score >= best_score:  # on a tie, the later stage wins
                best, best_score = weights, score
        return best

    data = server.dataset.manifest["fingerprint"], np.asarray(x)
    settings = steps, options.seed, options.metric, strategy, compile
    key = key_of((network, network.get_weights(), data, settings))
    return _pretrained_before(key, best_stage) if key else best_stage()
