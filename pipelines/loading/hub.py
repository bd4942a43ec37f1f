"""A published model's files, from a folder or the Hugging Face hub. Nothing in them is run."""

import contextlib
import functools
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from keras_models.architectures.names import HUB
from keras_models.base.errors import InputError
from keras_models.importing import pretrained
from keras_models.preprocessing.tokenizer import SPECIAL
from tfx_artifacts.store import folders

_WEIGHTS = "model.safetensors"
_log = logging.getLogger("fedweave")


class Published:
    def __init__(self, source: str) -> None:
        """`source` is a folder, or `hf:ORG/NAME` with perhaps `@REVISION`."""
        self._source = source

    @functools.cached_property
    def architecture(self) -> dict[str, Any]:
        config = self._json("config.json", required=True)
        own = "architecture" in config or config.get("model_type") == "bert"  # they have none
        processor = {} if own else self._json("preprocessor_config.json")
        try:
            found = pretrained.architecture(config, processor, self._source)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"Can't read the config.json of {self._source} ({type(error).__name__}: {error}). "
                "Use the one that was published with the weights."
            ) from None
        if not (own or processor):
            usual = f"the mean {found['mean']} and deviation {found['std']}"
            _log.info("%s has no preprocessor_config.json. Pixels get %s.", self._source, usual)
        return found

    def tokenizer(self) -> dict[str, Any]:
        """The arguments of a `Tokenizer`, but for its length."""
        if self._find("vocab.txt") or not self._find("tokenizer.json"):
            path = self._required("vocab.txt")
            pieces = path.read_text("utf-8", "replace").removesuffix("\n").split("\n")
        else:  # which is all that newer versions of Transformers save
            path = self._required("tokenizer.json")
            vocabulary = self._json(path.name).get("model", {}).get("vocab", {})
            pieces = (
                sorted(vocabulary, key=vocabulary.__getitem__)
                if isinstance(vocabulary, dict)
                else []
            )
        tokens = self.architecture["tokens"]
        whole = pieces[:1] == [SPECIAL[0]] and set(SPECIAL) <= set(pieces)
        # Some models round their table up, but none by a tenth.
        if not whole or not 0.9 <= len(pieces) / tokens <= 1:
            raise InputError(
                f"{path} is not this model's WordPiece vocabulary, of {tokens:,} "
                f"pieces from {SPECIAL[0]} on. Remove it, and fetch it again."
            )
        has_capitals = any("A" <= piece[:1] <= "Z" for piece in pieces)
        lower = self._json("tokenizer_config.json").get("do_lower_case", not has_capitals)
        return {"wordpieces": pieces, "cased": not lower}

    def weights(self) -> tuple[dict[str, np.ndarray], str]:
        """The tensors, and their file's SHA-256."""
        path = self._required(_WEIGHTS)
        checksum, stored_as = folders.sha256_of(path), path.resolve().name
        # The hub's cache names a large file by its checksum, and never checks it.
        if not re.fullmatch("[0-9a-f]{64}", stored_as) or stored_as == checksum:
            with contextlib.suppress(safetensors.SafetensorError, TypeError):
                return safetensors.numpy.load_file(path), checksum
        raise self._damaged(path)

    def _json(self, name: str, *, required: bool = False) -> dict[str, Any]:
        path = self._required(name) if required else self._find(name)
        if path is None:
            return {}
        with contextlib.suppress(ValueError):
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
        raise self._damaged(path)

    def _damaged(self, path: Path) -> InputError:
        if self._source.startswith(HUB):
            return InputError(
                f"The download of {path.name} for {self._source} is damaged. Remove "
                f"{path.resolve()}, and it will be fetched again."
            )
        return InputError(f"{path} is damaged. Copy it again.")

    def _required(self, name: str) -> Path:
        if path := self._find(name, required=True):
            return path
        if self._source.startswith(HUB):
            raise InputError(
                f"Can't download {name} for {self._source}. Check that the model has that file, "
                "the network, and HF_TOKEN if it is private. Without a network, copy the model's "
                "files into a folder, and pass its path instead."
            )
        if not Path(self._source).is_dir():
            raise InputError(
                f"{self._source} is no folder. For a model on the hub, write {HUB}{self._source}."
            )
        raise InputError(
            f"{self._source} has no {name}. It needs config.json, {_WEIGHTS} and, for BERT, "
            "vocab.txt. Weights in a pickle are never read."
        )

    def _find(self, name: str, *, required: bool = False) -> Path | None:
        if self._source.startswith(HUB):
            return _download(self._source.removeprefix(HUB), name, required)
        return path if (path := Path(self._source, name)).is_file() else None


def _download(source: str, name: str, required: bool) -> Path | None:
    """The cache comes first, so that a model which has been used once needs no network."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    repository, _, revision = source.partition("@")
    fetch = functools.partial(
        huggingface_hub.hf_hub_download, repository, name, revision=revision or None
    )
    with contextlib.suppress(OSError, ValueError):
        return Path(fetch(local_files_only=True))
    try:
        if required:
            _log.info("Downloading %s of %s.", name, source)
        else:  # One question: without a network, a download would retry for half a minute.
            address = huggingface_hub.hf_hub_url(repository, name, revision=revision or None)
            huggingface_hub.get_hf_file_metadata(address)
        return Path(fetch())
    except Exception as error:  # each version of the client has another library for HTTP
        if isinstance(error, OSError) and error.errno and error.filename:
            raise  # this machine's disk
        return None
