"""Parses model names. This module imports no TensorFlow and reads no file.

A name is a base, and then any changes: `resnet18+gn`, `mlp-64-32`, `hf:org/name+lora4+64px`.
"""

import dataclasses
import re
from typing import Literal, NamedTuple

from keras_models.base import live
from keras_models.base.errors import InputError, check_choice

AS_IS = "as-is:"  # before a name: a trained encoder, which gets no new head and no training
HUB = "hf:"
MAX_WIDTH, MAX_DEPTH, _MAX_SIDE, _DEFAULT_RANK = 8192, 48, 1024, 8
_FUNCTION = re.compile(r"[^\W\d][\w.]*:[^\W\d]\w*")
_CHANGE = re.compile(r"gn|frozen|lora([1-9]\d{0,2})?|[1-9]\d*px", re.ASCII)
_TRANSFORMERS = ("vit", "bert", "gpt")  # their first number is their depth
Takes = Literal["images", "signals", "masks", "text", "next tokens", "anything"]


class Family(NamedTuple):
    takes: Takes
    usual: tuple[int, ...]  # the numbers that may follow its name
    numbers: str  # what they mean
    more: bool = False  # whether further numbers add dense layers


FAMILIES = {
    "linear": Family("anything", (), "none: it is linear or logistic regression"),
    "mlp": Family("anything", (200,), "the widths of its dense layers", more=True),
    "table": Family("anything", (8, 256), "values for each column, then dense layers", True),
    "cnn": Family("images", (16, 32, 128), "two convolutions' filters, then dense layers", True),
    "conv1d": Family("signals", (32, 64, 128), "two stages' filters, then dense layers", True),
    "filterbank": Family("signals", (32, 256), "its filters in all, then dense layers", True),
    "unet": Family("masks", (8, 16, 32), "the filters at each of its levels", more=True),
    **{
        f"resnet{depth}": Family("images", (64,), "the first stage's filters")
        for depth in (8, 10, 12, 14, 18, 34)
    },
    "mobilenetv2": Family("images", (100,), "its width in percent"),
    "shufflenetv2": Family("images", (116,), "the first stage's channels"),
    "vgg16": Family("images", (512,), "the width of its dense layer"),
    "vit": Family("images", (6, 192), "layers, and their width"),
    "bag": Family("text", (32,), "the embeddings' width, then dense layers", more=True),
    "bert": Family("text", (2, 128), "layers, and their width"),
    "gpt": Family("next tokens", (2, 96), "layers, and their width"),
}
# The place of the first dense layer's width among a family's numbers.
_FIRST_DENSE = {"mlp": 0, "bag": 1, "table": 1, "filterbank": 1, "cnn": 2, "conv1d": 2}


class Published(NamedTuple):
    repository: str
    takes: Takes
    parameters: int  # without a head, at 224 pixels or 128 tokens


PUBLISHED = {
    "resnet18-imagenet": Published("timm/resnet18.a1_in1k", "images", 11_186_112),
    "resnet50-imagenet": Published("microsoft/resnet-50", "images", 23_561_152),
    "vit-base": Published("google/vit-base-patch16-224", "images", 85_797_888),
    "dinov2-small": Published("facebook/dinov2-small", "images", 21_628_416),
    "bert-tiny": Published("google/bert_uncased_L-2_H-128_A-2", "text", 4_320_000),
    "minilm": Published("sentence-transformers/all-MiniLM-L6-v2", "text", 22_417_152),
    "bert-base": Published("google-bert/bert-base-uncased", "text", 108_595_200),
    "distilgpt2": Published("distilbert/distilgpt2", "next tokens", 81_912_576),
    "gpt2": Published("openai-community/gpt2", "next tokens", 124_439_808),
}


@dataclasses.dataclass(frozen=True)
class Name:
    """A model's name, split into its base and its changes."""

    kind: Literal["built_in", "pretrained", "file", "function"]
    base: str  # a family, `hf:org/name`, a path, or `module:function`
    widths: tuple[int, ...] = ()
    group_norm: bool = False
    frozen: bool = False  # whether only the head and any adapters train
    lora: int = 0  # the adapters' rank
    side: int | None = None  # images are resized to this many pixels a side

    @classmethod
    def parse(cls, text: str) -> "Name":
        base, changes = split_changes(text.removeprefix(AS_IS))
        name = _base(base)
        for change in changes:
            name = name._with(change, text)
        return name

    @property
    def is_own(self) -> bool:
        return self.kind in ("file", "function")

    @property
    def values_per_column(self) -> int:
        """How many values the first dense layer gets for each value of a table."""
        return self.widths[0] if (self.kind, self.base) == ("built_in", "table") else 1

    @property
    def adam_rate(self) -> float:
        """The default learning rate for Adam. Pretrained weights need small steps."""
        return 0.0001 if self.kind == "pretrained" and not self.frozen else 0.001

    def _with(self, change: str, text: str) -> "Name":
        number = int(re.sub(r"\D", "", change) or _DEFAULT_RANK)
        pretrained, built_in = self.kind == "pretrained", self.kind == "built_in"
        if change == "gn":
            fits = built_in and self.base.startswith(("resnet", "shufflenet"))
            changed, suits = dataclasses.replace(self, group_norm=True), "resnet and shufflenetv2"
        elif change.endswith("px"):
            fits = number <= _MAX_SIDE and not self.is_own
            changed = dataclasses.replace(self, side=number)
            suits = f"built-in and pretrained models, up to {_MAX_SIDE}px"
        else:
            fits, suits = pretrained, "pretrained models, which `fedweave models` lists"
            rank = self.lora if change == "frozen" else number
            changed = dataclasses.replace(self, frozen=True, lora=rank)
        if not fits:
            raise InputError(f"Can't use +{change} in {text}. It is for {suits}.")
        return changed


def split_changes(text: str) -> tuple[str, list[str]]:
    """Splits a name into its base and its changes. A base that is a path may contain `+`."""
    parts, changes = text.split("+"), []
    while len(parts) > 1 and _CHANGE.fullmatch(parts[-1]):
        changes.append(parts.pop())
    return "+".join(parts), changes[::-1]


def _base(base: str) -> Name:
    if is_file(base):
        return Name("file", base)
    if "+" in base.rpartition("/")[2]:
        check_choice(
            f"change in {base}:", base.rpartition("+")[2], ("gn", "frozen", "lora", "64px")
        )
    if base in PUBLISHED:
        return Name("pretrained", HUB + PUBLISHED[base].repository)
    if base.startswith(HUB) or "/" in base:
        return Name("pretrained", base)
    if _FUNCTION.fullmatch(base) or live.is_name(base):
        return Name("function", base)
    family, *numbers = base.split("-")
    if family not in FAMILIES or (numbers and not numbers[0].isdecimal()):
        _refuse(base)
    _, usual, meaning, more = FAMILIES[family]
    if numbers and not usual:
        raise InputError(f"{family} takes no numbers. For hidden layers, use a model like mlp-64.")
    widths = (
        tuple(int(number) if re.fullmatch("[1-9][0-9]{0,3}", number) else 0 for number in numbers)
        or usual
    )
    counted = len(widths) == len(usual) or (more and len(widths) > len(usual))
    too_deep = family in _TRANSFORMERS and widths[0] > MAX_DEPTH
    if not counted or too_deep or not all(0 < width <= MAX_WIDTH for width in widths):
        raise InputError(
            f"Can't read the model {base!r}. Give widths up to {MAX_WIDTH}, as in "
            f"{_format_name(family, usual)}: {meaning}{f', up to {MAX_DEPTH} deep' * too_deep}."
        )
    return Name("built_in", family, widths)


def _refuse(unknown: str) -> None:
    """Raises with the nearest name: `mlp` for `mpl-64-32`, and `resnet18` for `resnet-18`."""
    joined = re.sub("[-_]", "", unknown.lower())
    try:
        typed = unknown if joined in FAMILIES else re.sub(r"(-\d+)+$", "", unknown)
        check_choice("model", typed, [*FAMILIES, *PUBLISHED])
    except InputError as error:
        raise InputError(
            f"{error} Or give {HUB}ORG/NAME, ./FOLDER, FILE.keras or MODULE:FUNCTION."
        ) from None


def check_name(name: str) -> str:
    """Returns `name` if it can be parsed, and otherwise raises."""
    Name.parse(name)
    return name


def is_file(name: str) -> bool:
    return name.lower().endswith((".keras", ".h5", ".hdf5"))


def smaller_models(name: str) -> list[str]:
    """Returns three sizes of a model, ending with itself. ResNet-18's are from TAKFL's paper."""
    parsed, changes = Name.parse(name), split_changes(name)[1]
    if parsed.kind != "built_in" or parsed.base in ("linear", "vgg16"):
        raise InputError(f"{name} has no smaller sizes. Name each model in --prototypes.")
    if parsed.base in ("resnet18", "resnet34"):
        widths = parsed.widths if "-" in name else ()
        return [*(_format_name(f"resnet{depth}", widths, changes) for depth in (8, 14)), name]
    kept = int(parsed.base in (*_TRANSFORMERS, "table"))  # their first number is no width
    shrunk = (
        (*parsed.widths[:kept], *(max(width // divisor, 2) for width in parsed.widths[kept:]))
        for divisor in ((12, 3) if parsed.base == "mlp" else (4, 2))
    )
    return [*(_format_name(parsed.base, widths, changes) for widths in shrunk), name]


def larger_models(name: str) -> list[str]:
    """Returns five variants of a model, ending with itself. As in pFedMoE's paper, they have a
    wider first dense layer, and one has fewer filters. A model without dense layers has none."""
    parsed, changes = Name.parse(name), split_changes(name)[1]
    first_dense = _FIRST_DENSE.get(parsed.base, len(parsed.widths))
    if not parsed.widths[first_dense:]:
        return [name]
    filters, (first, *rest) = parsed.widths[:first_dense], parsed.widths[first_dense:]
    fewer = ((*filters[:-1], max(filters[-1] // 2, 1)), 4) if filters else ((), 3)
    variants = [
        (*before, min(round(first * factor), MAX_WIDTH), *rest)
        for before, factor in [(filters, 4), fewer, (filters, 2), (filters, 1.6)]
    ]
    return [
        *dict.fromkeys([*(_format_name(parsed.base, widths, changes) for widths in variants), name])
    ]


def _format_name(family: str, widths: tuple[int, ...], changes: list[str] | None = None) -> str:
    return "+".join(["-".join(map(str, (family, *widths))), *(changes or ())])
