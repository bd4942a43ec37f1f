"""Reads TensorFlow Datasets. TFDS gives the metadata, and workers read the TFRecords directly."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError, check_choice
from pipelines.data import storage
from pipelines.data.readers.source import FAULT, Request, Source
from pipelines.data.readers.tfrecord import TfRecordSource

PREFIX = "tfds:"
_TEST_SPLITS = ("test", "validation", "valid", "val")  # the first that exists is the test split


def prepared_folders(files: list[Path]) -> list[Path]:
    """Returns the folders among `files` that hold a prepared TFDS dataset."""
    described = {file.parent for file in files if file.name == "dataset_info.json"}
    return [f.parent for f in files if f.name == "features.json" and f.parent in described]


def prepare(name: str) -> Path:
    """Returns the dataset's folder, after downloading it if it is not on this machine."""
    tfds = _library()
    try:
        try:
            builder = tfds.core.read_only_builder.builder_from_files(name)
        except tfds.core.DatasetNotFoundError:
            plain = name.partition("/")[0].partition(":")[0]
            check_choice("TFDS dataset", plain, tfds.list_builders(with_community_datasets=False))
            builder = tfds.builder(name)
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
    except InputError:
        raise
    except Exception as error:  # each dataset's own code may fail in its own way
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"TFDS can't prepare {name}: {reason} Run `tfds build`, and pass its folder."
        ) from None
    return storage.locate(builder.data_dir)


def open_tfds(folder: Path, request: Request) -> list[Source]:
    """Returns a source for each shard of a prepared dataset's train and test splits."""
    info = _info(folder)
    features = dict(_leaves(info.features))
    names = {name: spec.names for name, spec in features.items() if getattr(spec, "names", None)}
    keys = info.supervised_keys
    if not request.label and keys and isinstance(keys[1], str):
        request = dataclasses.replace(request, label=keys[1])
    pixels = next((name for name, spec in features.items() if _is_pixel_tensor(spec)), None)
    if pixels:
        request = dataclasses.replace(request, image_size=(*features[pixels].shape, 1)[:3])

    splits = list(info.splits)
    main = "train" if "train" in splits else splits[0]
    test = next((name for name in _TEST_SPLITS if name in splits and name != main), None)
    sources: list[Source] = []

    def add(split: str, asked: Request) -> list[Source]:
        start, shards = len(sources), info.splits[split]
        for name, rows in zip(shards.filenames, shards.shard_lengths, strict=True):
            if rows:
                like = asked.like(sources[0]) if sources else asked
                sources.append(TfRecordSource(folder / name, like, names, pixels))
        return sources[start:]

    if not add(test if test and request.test_split else main, request):
        raise InputError(f"{folder} has no rows. Pass a dataset with examples in it.")
    if test and request.labelled and (tests := add(test, request.for_test_split())):
        if next(tests[0].blocks())[FAULT].null_count:
            for source in tests:
                source.is_test = True
        else:  # this test split has no labels
            sources, test = sources[: -len(tests)], None
    if request.labelled and (unused := [name for name in splits if name not in (main, test)]):
        sources[0].add_note(f"Splits left out: {', '.join(unused)}.")
    return sources


def _info(folder: Path) -> Any:
    tfds = _library()
    with tempfile.TemporaryDirectory() as local:  # TFDS would not go through Beam's file systems
        for file in storage.find_files(folder)[1]:
            if file.suffix in (".json", ".txt"):
                Path(local, file.name).write_bytes(file.read_bytes())
        try:
            info = tfds.builder_from_directory(local).info
            next(iter(info.splits))
        except Exception:  # TFDS raises errors of many kinds
            raise InputError(f"{folder} is not a whole TFDS dataset. Prepare it again.") from None
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise InputError(
            f"{folder} is stored as {info.file_format.value}. Prepare it as tfrecord, the default."
        )
    return info


def _leaves(feature: Any, name: str = "") -> list[tuple[str, Any]]:
    """Lists the nested features under their names in a `tf.train.Example`."""
    if not isinstance(feature, _library().features.FeaturesDict):
        return [(name, feature)]
    return [
        leaf
        for key, child in feature.items()
        for leaf in _leaves(child, f"{name}/{key}".lstrip("/"))
    ]


def _is_pixel_tensor(feature: Any) -> bool:
    return (
        type(feature) is _library().features.Tensor
        and feature.np_dtype == np.uint8
        and len(feature.shape) in (2, 3)
        and None not in feature.shape
    )


def _library() -> Any:
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or Google's libraries seek a metadata server
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # TFDS has no public switch for its look-ups there
    return tfds
