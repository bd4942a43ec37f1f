"""Reads a published model's files from a folder or the Hugging Face hub, and runs none of them."""

import contextlib
import functools
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from keras_models.architectures import published
from keras_models.architectures.names import HUB
from keras_models.base.errors import InputError
from keras_models.preprocessing.tokenizer import SPECIAL, byte_letters
from tfx_artifacts.store import folders

_WEIGHTS = "model.safetensors"
_log = logging.getLogger("fedweave")


class Published:
    """The model in the folder `source`, or on the hub as `hf:ORG/NAME[@REVISION]`."""

    def __init__(self, source: str) -> None:
        self._source = source

    @functools.cached_property
    def architecture(self) -> dict[str, Any]:
        config = self._json("config.json", required=True)
        reads_text = config.get("model_type") in ("bert", "gpt2")
        needs_no_processor = reads_text or "architecture" in config  # timm keeps it in the config
        processor = {} if needs_no_processor else self._json("preprocessor_config.json")
        try:
            config = published.architecture(config, processor, self._source)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"Can't read the config.json of {self._source} ({type(error).__name__}: {error}). "
                "Use the one that was published with the weights."
            ) from None
        if not (needs_no_processor or processor):
            usual = f"the mean {config['mean']} and deviation {config['std']}"
            _log.info("%s has no preprocessor_config.json. Pixels get %s.", self._source, usual)
        return config

    def tokenizer(self) -> dict[str, Any]:
        """Returns the arguments of the model's tokeniser, other than its length."""
        if self.architecture["family"] == "gpt2":
            return self._byte_pairs()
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
        config = self._json("tokenizer_config.json")
        lower = config.get("do_lower_case", not has_capitals)
        settings = {"wordpieces": pieces, "cased": not lower}
        if config.get("strip_accents") not in (None, lower):
            settings["accented"] = not config["strip_accents"]
        if config.get("tokenize_chinese_chars") is False:
            settings["splits_chinese"] = False
        return settings

    def _byte_pairs(self) -> dict[str, Any]:
        if self._find("vocab.json") or not self._find("tokenizer.json"):
            vocabulary = self._json("vocab.json", required=True)
            lines = self._required("merges.txt").read_text("utf-8-sig", "replace").splitlines()
            merges = [line for line in lines if line and not line.startswith("#version")]
            saved: dict[str, Any] = {"model": {"vocab": vocabulary, "merges": merges}}
        else:
            saved = self._json("tokenizer.json")
        try:
            settings = self._json("tokenizer_config.json")
            return _byte_pair_settings(saved, settings, self._json("config.json"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"Can't use the tokeniser of {self._source}: {error}. It must be the byte-level "
                "BPE that was published with the weights."
            ) from None

    def weights(self) -> tuple[dict[str, np.ndarray], str]:
        """Returns the tensors, and their file's SHA-256."""
        path = self._required(_WEIGHTS)
        checksum = folders.sha256_of(path)
        if _published_checksum(path) in (None, checksum):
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
                f"{self._source} has no {name}. Choose a model that has one, or copy the model's "
                "files into a folder with it, and pass the folder's path instead."
            )
        if not Path(self._source).is_dir():
            raise InputError(
                f"{self._source} is no folder. For a model on the hub, write {HUB}{self._source}."
            )
        raise InputError(
            f"{self._source} has no {name}. It needs config.json, {_WEIGHTS} and, for BERT, "
            "vocab.txt, or for GPT-2, vocab.json and merges.txt. Weights in a pickle are never "
            "read."
        )

    def _find(self, name: str, *, required: bool = False) -> Path | None:
        if self._source.startswith(HUB):
            return _download(self._source.removeprefix(HUB), name, required)
        return path if (path := Path(self._source, name)).is_file() else None


def _byte_pair_settings(
    saved: Mapping[str, Any], settings: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of a `BytePairTokenizer`, given the contents of `tokenizer.json`,
    `tokenizer_config.json` and `config.json`. It raises ValueError if they don't fit."""
    vocabulary, merges = saved["model"]["vocab"], saved["model"]["merges"]
    splitter = saved.get("pre_tokenizer") or {"type": "ByteLevel"}
    spaced = settings.get("add_prefix_space") or splitter.get("add_prefix_space")
    if spaced or splitter["type"] != "ByteLevel" or saved.get("normalizer"):
        raise ValueError("it changes or splits text in another way than GPT-2's")
    tokens, end = config["vocab_size"], config.get("eos_token_id", 50256)
    pieces = {index: piece for piece, index in vocabulary.items()}
    # Some models round their table up, but none by a tenth.
    if not (0.9 * tokens <= len(pieces) and pieces.keys() <= {*range(tokens)}):
        raise ValueError(f"it has {len(pieces):,} tokens, and the model {tokens:,}")
    if end not in range(tokens):
        raise ValueError(f"the eos_token_id of config.json, {end}, is none of the tokens")
    if not vocabulary.keys() >= {*byte_letters()}:
        raise ValueError("some bytes have no token")
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    for pair in pairs:
        if len(pair) != 2 or not vocabulary.keys() >= {*pair, "".join(pair)}:
            raise ValueError(f"the merge {' '.join(pair)!r} is not in the vocabulary")
    if not pairs or len(pairs) < 0.9 * (len(pieces) - 256) - 1:
        raise ValueError(f"{len(pairs):,} merges can't make {len(pieces):,} tokens")
    return {
        "pieces": [pieces.get(index, "") for index in range(tokens)],
        "merges": [" ".join(pair) for pair in pairs],
        "end": end,
    }


def _published_checksum(path: Path) -> str | None:
    """Returns the SHA-256 by which the hub's cache names a large file, and which it never checks.

    Only the first link holds it. With Xet storage a second one leads to a name of another hash.
    """
    blob = path.readlink() if path.is_symlink() else path
    is_named = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    return blob.name if is_named else None


def _download(source: str, name: str, required: bool) -> Path | None:
    """Returns the file's path in the hub's cache, or None if the model has no such file.

    The cache comes first, so that a model which has been used once needs no network.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    repository, _, revision = source.partition("@")
    try:
        cached = hub.try_to_load_from_cache(repository, name, revision=revision or None)
        if cached is not None:  # the cache also remembers which files a model lacks
            return Path(cached) if isinstance(cached, str) else None
        if hub.constants.HF_HUB_OFFLINE and not required:
            _log.warning("HF_HUB_OFFLINE is set, so %s is taken to have no %s.", source, name)
            return None
        if name == _WEIGHTS:
            _log.info("Downloading %s of %s.", name, source)
        return Path(hub.hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # each version of the client has another library for HTTP
        if isinstance(error, OSError) and error.errno and error.filename:
            raise  # this machine's disk
        if reason := _why_not_downloaded(error):
            raise InputError(f"Can't download {name} for {HUB}{source}. {reason}") from None
        return None


def _why_not_downloaded(error: Exception) -> str | None:
    """Returns the cause and its cure, or None if the hub answered that there is no such file."""
    from huggingface_hub import errors

    # The client reports a timeout or a 429 as a missing entry, with the real error as its cause.
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    status = next((reply.status_code for reply in responses if reply is not None), None)
    unknown = (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    )
    if isinstance(error, unknown) or status in (401, 403):
        return "Check its name and revision, and HF_TOKEN if it is private or gated."
    if status == 404:
        return None
    if status == 429:
        return "The hub limits requests (429). Try again in a few minutes, or set HF_TOKEN."
    failure = f"answered with {status}" if status else "can't be reached, or timed out"
    return (
        f"The hub {failure}. Try again. Without a network, set HF_HUB_OFFLINE=1 to use the cache, "
        "or copy the model's files into a folder and pass its path."
    )
