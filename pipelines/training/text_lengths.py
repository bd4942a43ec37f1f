"""Chooses how many tokens of each text a classifier reads, and says how many texts that cuts."""

from pathlib import Path

from keras_models.architectures.names import Name, is_file
from keras_models.preprocessing.encoders import DEFAULT_TOKENS
from pipelines.data.dataset import Dataset
from pipelines.options.training import TrainOptions
from pipelines.runs.run import Run

_LENGTHS = (DEFAULT_TOKENS, 256, 512)  # BERT reads no more
_TOLERATED = 0.02  # the share of texts that may be cut before the length is doubled
_WORDS_A_PIECE = 0.75  # a pretrained model cuts some words into several


def default_length(dataset: Dataset, options: TrainOptions) -> int:
    """Fits the texts, unless the model has a length of its own or their lengths are private."""
    if options.init and not is_file(options.init):
        tokenizer = Run(Path(options.init)).manifest["features"][0].get("tokenizer", {})
        return tokenizer.get("length", DEFAULT_TOKENS)
    if options.private or Name.parse(str(options.encoder or options.model)).is_own:
        return DEFAULT_TOKENS
    fitting = (length for length in _LENGTHS if _cut_share(dataset, options, length) <= _TOLERATED)
    return next(fitting, _LENGTHS[-1])


def cut_note(dataset: Dataset, options: TrainOptions) -> str | None:
    length = options.max_tokens or DEFAULT_TOKENS
    if dataset.features[0]["type"] != "text" or dataset.task.reads_windows:
        return None
    advice = f"cut at {length:,} tokens. --max_tokens sets that length."
    if options.private or "long_texts" not in dataset.manifest:
        return f"Any longer texts are {advice}"
    if not (share := _cut_share(dataset, options, length)):
        return f"Up to {length:,} tokens of each text are read." * (length > DEFAULT_TOKENS)
    rows = round(share * dataset.manifest["examples"])
    return (
        f"{'Some' if dataset.sites else f'About {rows:,} ({share:.1%})'} of the texts are {advice}"
    )


def _cut_share(dataset: Dataset, options: TrainOptions, length: int) -> float:
    is_pretrained = Name.parse(str(options.encoder or options.model)).kind == "pretrained"
    words = length * _WORDS_A_PIECE if is_pretrained else length
    shares = {int(limit): share for limit, share in dataset.manifest.get("long_texts", {}).items()}
    return shares.get(max((limit for limit in shares if limit <= words), default=0), 0)
