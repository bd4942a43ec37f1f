"""The `generate` command, which continues a prompt with a next-token export."""

import logging
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from keras_models.generation.options import GenerateOptions
from keras_models.tasks.registry import task_kind
from pipelines.data.readers.text import choose_encoding, text_lines
from tfx_artifacts.export.saved_model import Export

_log = logging.getLogger("fedweave")


def generate(
    model: str | PathLike[str],
    prompt: str = "",
    *,
    context: str | PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Writes text that continues a prompt.

    Args:
        model: The folder of a next-token export.
        prompt: The start of the text.
        context: A file of text by which a routed export chooses its experts, instead of the prompt.
        **options: `tokens`, `temperature` and `seed`.

    Returns:
        The `prompt`, the `text` that follows it, and the number of `tokens` in that. A routed
        export adds the `experts` that wrote, and their `shares`.
    """
    (settings,) = parse_options(options, GenerateOptions)
    export = Export(Path(model))
    if "generate" not in export.manifest["signatures"]:
        kind = task_kind(export.manifest)
        raise InputError(
            f"{export.path} is for {kind}, and writes no text. Use `fedweave predict`, or train on "
            "a dataset that was partitioned with --task next_token."
        )
    inputs = {
        "prompt": np.array([prompt.encode("utf-8", "replace")], object),
        "tokens": np.array([settings.tokens], np.int32),
        "temperature": np.array([settings.temperature], np.float32),
        "seed": np.array([settings.seed], np.int32),
    }
    if "route" in export.manifest["signatures"]:
        inputs["context"] = np.array([_read(Path(context)) if context else ""], object)
    elif context:
        raise InputError(
            f"{export.path} has no experts for --context to choose among. Leave it out, or train "
            "with --method ddome."
        )
    outputs = export.load().signatures["generate"](**inputs)
    answer = {name: tensor.numpy().tolist()[0] for name, tensor in outputs.items()}
    return {**answer, "prompt": prompt, "text": answer["text"].decode()}


def _read(path: Path) -> str:
    encoding, notes = choose_encoding(path, None)
    for note in notes:
        _log.info("%s", note.partition(" --encoding")[0])
    text = "".join(text_lines(path, encoding)).replace("\r\n", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty. Put a sample of the client's text in it.")
    return text
