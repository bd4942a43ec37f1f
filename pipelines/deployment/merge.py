"""The `merge` command, which combines Keras models that were fine-tuned from the same base."""

import logging
import zipfile
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from keras_models.core.keras_compat import all_layers
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update
from keras_models.importing import surgery
from keras_models.merging.lambdas import parse_lambdas
from keras_models.merging.rules import MergeRule, TaskVectors
from pipelines.options.commands import MergeOptions
from tfx_artifacts.store import folders, keras_files

_log = logging.getLogger("fedweave")


def merge(
    base: str | PathLike[str],
    tuned: Sequence[str | PathLike[str]],
    out: str | PathLike[str],
    **options: Any,
) -> Path:
    """Merges fine-tuned models by their differences from their common base.

    Args:
        base: The `.keras` or `.h5` file that they started from.
        tuned: The fine-tuned files.
        out: The `.keras` file to write, which must not exist.
        **options: The fields of `MergeOptions`.

    Returns:
        The path `out`.
    """
    (settings,) = parse_options(options, MergeOptions)
    path = Path(out)
    if path.suffix != ".keras" or path.exists():
        raise InputError(f"--out must be a new file that ends in .keras, and {path} is not.")
    lambdas = parse_lambdas(
        settings.lambdas or ["1"] * len(tuned),
        (len(tuned),),
        f"{len(tuned)} numbers, one for each model",
    )
    rule = MergeRule.named(
        settings.rule.replace("adamerging", "sum"),
        trim_rate=settings.trim_rate,
        drop_rate=settings.drop_rate,
        scale=settings.scale,
    )
    network = _load_trainable(Path(base))
    start, vectors = network.get_weights(), []
    for index, file in enumerate(map(Path, tuned)):
        other = _load_trainable(file)
        surgery.require_same_layers(
            network.model,
            other.model,
            file,
            "the base",
            "Merge only models that were fine-tuned from the base.",
        )
        vector = Update.between(start, other.get_weights())
        sparse = rule.sparsify(vector.trainable, derive_seed(settings.seed, index))
        vectors.append(vector._replace(trainable=sparse))

    merging, weights = TaskVectors(network, start, vectors, rule), tf.constant(lambdas[:, None])
    if settings.data:
        x = _rows(Path(settings.data), network.input_spec)
        weights = merging.learn_lambdas(x, derive_seed(settings.seed), per_layer=settings.per_layer)
        _log.info("Learnt λ: %s", ", ".join(f"{mean:.2f}" for mean in np.mean(weights, axis=1)))
    network.set_weights(merging.merge(weights))
    sites = {site for file in (base, *tuned) for site in keras_files.sites_of(Path(file))}
    with folders.new_file(path) as temporary:
        keras_files.save_like(Path(base), network.model, temporary, sorted(sites))
    return path


def _load_trainable(path: Path) -> Network:
    """Loads a model with every layer unfrozen, since another file may have trained it."""
    model = keras_files.load(path)
    for layer in all_layers(model):  # Keras 3 passes on only a change of the model's own flag
        layer.trainable = True
    return Network(model)


def _rows(path: Path, spec: tf.TensorSpec) -> tf.Tensor:
    """Reads the inputs without preprocessing: a user's model either has its own or needs none."""
    try:
        with np.load(path, allow_pickle=False) as file:
            x = next(file[key] for key in ("x", "x_train", "x_test") if key in file)
        x = x[..., None] if x.ndim + 1 == spec.shape.rank else x
        if len(x) and spec.shape.is_compatible_with(x.shape):
            return tf.constant(x.astype(spec.dtype.as_numpy_dtype))
    except (OSError, ValueError, TypeError, EOFError, StopIteration, zipfile.BadZipFile):
        pass
    raise InputError(
        f"--data must be an .npz whose array x has the shape {spec.shape}, and {path} is not."
    )
