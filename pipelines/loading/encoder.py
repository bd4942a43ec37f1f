"""Builds a run's `encode` step: preprocessing, any tokeniser, and any frozen `--encoder`."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.architectures.names import AS_IS, Name, is_file
from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.experts.routing import CommonExpert, embedder
from keras_models.preprocessing.encoders import Encoder, Frozen, WindowEncoder, is_table
from keras_models.tasks.registry import stored_task, task_class, task_kind
from pipelines.data.dataset import Dataset
from pipelines.loading.hub import Published
from pipelines.loading.models import load_model
from pipelines.options.training import TrainOptions
from pipelines.runs.run import Run

_ROWS_TO_STANDARDISE = 512


def new_encoder(dataset: Dataset, models: list[str], options: TrainOptions) -> Encoder:
    """Builds the encoder of a new run, which all of its `models` share."""
    _require_fitting_encoder(options.encoder, models)
    features = dataset.features
    if dataset.task.reads_windows:
        tokenizer = {**_tokenizer(models, options, "gpt2"), "length": options.max_tokens}
        return WindowEncoder([{**features[0], "tokenizer": tokenizer}], dataset.task.kind)
    if features[0]["type"] == "text":
        readers = [options.encoder] if options.encoder else models
        tokenizer = {**_tokenizer(readers, options, "bert"), "length": options.max_tokens}
        features = [{**features[0], "tokenizer": tokenizer}, *features[1:]]
    if not options.encoder:
        return Encoder(features)
    # It reads only the text or the array. A table's columns are put beside its features.
    plain = Encoder([feature for feature in features if not is_table([feature])] or features)
    spec, model = load_model(plain.spec_of(AS_IS + options.encoder, len(dataset.classes)), options)
    network, pool = embedder(model, spec.classes), dataset.pools["pretrain"]
    if pool["examples"]:
        inputs = dataset.read(*pool["parts"]).inputs
        sample = np.random.default_rng(0).permutation(pool["examples"])[:_ROWS_TO_STANDARDISE]
        x = plain.encode({name: inputs[name][sample] for name in plain.input_spec})
        return Encoder(features, Frozen(spec, CommonExpert.fit(network, x)))
    zeros = np.zeros(network.width, np.float32)
    return Encoder(features, Frozen(spec, CommonExpert(network.get_weights(), zeros, zeros + 1)))


def stored_encoder(run: Run) -> Encoder:
    """Rebuilds the encoder of a stored run."""
    return rebuilt_encoder(
        run.manifest, lambda like: run.load(run.fixed_file, {"encoder": like})["encoder"]
    )


def rebuilt_encoder(
    described: Mapping[str, Any], load: Callable[[CommonExpert], CommonExpert]
) -> Encoder:
    """Rebuilds an encoder from the `features`, `task` and `encoder` of a run's manifest.

    `load` returns the frozen model's weights, given their structure.
    """
    if task_class(task_kind(described)).reads_windows:
        return WindowEncoder(described["features"], task_kind(described))
    if not described["encoder"]:
        return Encoder(described["features"])
    spec = ModelSpec.from_json(described["encoder"])
    weights = load(CommonExpert.spec(embedder(spec.build(), spec.classes)))
    return Encoder(described["features"], Frozen(spec, weights))


def _require_fitting_encoder(encoder: str | None, names: list[str]) -> None:
    if not encoder:
        return
    if Name.parse(encoder).kind == "built_in" or Name.parse(encoder).lora:
        raise InputError(
            f"--encoder is never trained, and {encoder} would have to be. Pass it to --model, or "
            "give a pretrained model without +lora."
        )
    for name in names:
        if not (parsed := Name.parse(name)).is_own and parsed.base != "mlp":
            raise InputError(
                f"With --encoder a row is a vector of features, which {name.removeprefix(AS_IS)} "
                "can't read. Use an mlp, or leave out --encoder."
            )


def _tokenizer(models: list[str], options: TrainOptions, family: str) -> dict[str, Any]:
    """Returns the settings of the tokeniser that all of a run's models share.

    They are those of a pretrained model of this `family`. Without one they are empty, which stands
    for hashed words or bytes.
    """
    tokenizers = {}
    if options.init and not is_file(options.init) and not options.encoder:
        manifest = Run(Path(options.init)).manifest
        if stored_task(manifest).reads_windows != (family == "gpt2"):
            raise InputError(
                f"{options.init} is for {task_kind(manifest)}, and reads text as other tokens than "
                "this task does. Leave out --init."
            )
        earlier = manifest["features"][0].get("tokenizer", {})
        tokenizers[options.init] = {key: value for key, value in earlier.items() if key != "length"}
        models = [text for text in models if text != options.model]
    for text in models:
        name = Name.parse(text)
        if (
            name.kind == "pretrained"
            and (published := Published(name.base)).architecture["family"] == family
        ):
            tokenizers[text.removeprefix(AS_IS)] = published.tokenizer()
    for (first, settings), (other, others) in itertools.pairwise(tokenizers.items()):
        if settings != others:
            raise InputError(
                f"{first} and {other} have different vocabularies. Use models that share one."
            )
    return next(iter(tokenizers.values()), {})
