"""Decodes images into uint8 arrays of one shape, and reads folders of them.

A folder holds `class/…` or `client/class/…`, perhaps under `train/` and `test/`.
"""

import collections
import contextlib
import functools
import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image, ImageOps, ImageStat

from keras_models.base.errors import InputError, check_choice
from pipelines.data.options import MAX_PIXELS
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.source import (
    ARRAY,
    BLOCK_BYTES,
    CLIENT,
    FILE,
    GROUP,
    IMAGE_PATH,
    KEY,
    LABEL,
    MAIN,
    TEST_SPLIT,
    Reject,
    Request,
    Source,
    array_column,
)

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".ppm", ".pgm", ".pbm"}
_TEST_SPLITS = ("test", "val", "valid", "validation")  # the first that exists is the test split
_FILES_PER_SOURCE = 1024
_SEVERAL, _FEW_PIXELS = 5, 0.01  # one image may be dark, and a few pixels too bright
SAMPLE = 200  # images that decide the shape
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]  # none starts another program
_MAX_DEFAULT_SIDE = 128
_NEARLY_WHITE = 235
_ROTATED = (5, 6, 7, 8)  # EXIF orientations that swap height and width


class UnreadableError(Exception):
    """Says why one image can't be used."""


def is_image(value: Any) -> bool:
    return isinstance(value, bytes) and shape_of(value) is not None


def choose_shape(sample: Iterable[Any], asked: Sequence[int]) -> tuple[tuple[int, ...], list[str]]:
    """Returns the shape to decode images to, and a note if they will be resized.

    Whatever `asked` leaves open is taken from the sample's commonest size, and its channels.
    """
    if len(asked) == 3:
        return tuple(asked), []
    shapes = [shape for shape in map(shape_of, sample) if shape] or [(1, 1, 1)]
    sizes = collections.Counter(shape[:2] for shape in shapes)
    channels = max(shape[2] for shape in shapes)
    if asked:
        return (*asked, channels), []
    ((size, _),) = sizes.most_common(1)
    scale = min(_MAX_DEFAULT_SIDE / max(size), 1)
    height, width = (max(round(side * scale), 1) for side in size)
    note = f"Images are resized to {height}×{width}. --image_size chooses another size."
    return (height, width, channels), [note] * (scale < 1 or len(sizes) > 1)


def choose_bit_depth(sample: Iterable[Any], request: Request) -> tuple[int, list[str]]:
    """Returns the bit depth to read 16-bit images with, and notes. By default the sample decides.

    Sensors of 10 to 14 bits fill only the low bits. All images share one depth, since scaling each
    by its own brightest pixel would erase the differences between them.
    """
    grey, colour = [], []
    for content in sample:
        with contextlib.suppress(UnreadableError), opened(content) as image:
            if image.mode.startswith("I"):
                grey.append(int(np.asarray(image).max()))
            elif ";16" in str(getattr(image, "tile", "")):  # Pillow keeps only their high byte
                colour.append(int(np.asarray(image.convert("RGB")).max()))
    asked = request.bit_depth
    used = max(max(grey, default=0).bit_length(), 8) if any(grey) else asked or 16
    depth, notes = asked or used, []
    if asked is None and depth != 16:
        notes.append(f"The images use {depth} bits, so {2**depth - 1:,} is white. See --bit_depth.")
    if used <= depth - 4:
        dark = (
            f"The images use {used} bits, but are read with a --bit_depth of {depth}, so they look "
            "nearly black."
        )
        if len(grey) >= _SEVERAL and not request.labelled:
            raise InputError(f"{dark} Save them as the model's training images were saved.")
        notes.append(dark)
    if colour and max(colour) < 16:
        dark = "The 16-bit colour images use at most 12 bits, so they look nearly black."
        if len(colour) >= _SEVERAL:
            raise InputError(f"{dark} Save them with 8 bits, or in grey.")
        notes.append(dark)
    return depth, notes


def decode(images: Sequence[Any], source: Source, faults: dict[int, str]) -> pa.Array:
    """Decodes paths or bytes. An unreadable image stays black, and is added to `faults`."""
    shape = source.array_shape or ()
    pixels = np.zeros([len(images), *shape], np.uint8)
    for row, content in enumerate(images):
        has_raw_size = isinstance(content, bytes) and len(content) == math.prod(shape)
        if has_raw_size and not is_image(content):
            pixels[row] = np.frombuffer(content, np.uint8).reshape(shape)
            continue
        try:
            with opened(content) as image:
                pixels[row] = np.asarray(_convert(image, shape, source)).reshape(shape)
        except UnreadableError as error:
            faults.setdefault(row, str(error))
    return array_column(pixels)


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes H×W or H×W×C uint8 values as a PNG."""
    file = io.BytesIO()
    plain = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    Image.fromarray(plain).save(file, "PNG", compress_level=1)
    return file.getvalue()


def shape_of(content: Any) -> tuple[int, int, int] | None:
    with contextlib.suppress(UnreadableError), opened(content) as image:
        width, height = image.size
        # Pillow gives a TIFF's size after turning it.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _ROTATED:
            width, height = height, width
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3
    return None


def _convert(image: Image.Image, shape: Sequence[int], source: Source) -> Image.Image:
    height, width, channels = shape
    image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes at a smaller size
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise UnreadableError("the image has floating-point pixels. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits at 255
        values, white = np.asarray(image, np.int64), 2**source.bit_depth - 1
        if source.guesses_bit_depth and np.mean(values > white) > _FEW_PIXELS:
            raise UnreadableError(
                f"the image is brighter than the others' {source.bit_depth} bits. Pass --bit_depth."
            )
        if values.min() < 0 or values.max() > white:
            source.counts[f"Pixels of images are cut off at 0 and {white:,} (see --bit_depth)"] += 1
        image = Image.fromarray((values.clip(0, white) >> source.bit_depth - 8).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if light := _vanishes_on_white(image):
            source.counts["White images with transparency are put on black"] += 1
        background = Image.new("RGBA", image.size, "black" if light else "white")
        image = Image.alpha_composite(background, image)
    image = image.convert("L" if channels == 1 else "RGB")
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _vanishes_on_white(image: Image.Image) -> bool:
    grey, alpha = image.convert("LA").split()
    varies = len(set(alpha.getextrema())) > 1
    return varies and ImageStat.Stat(grey, mask=alpha).mean[0] > _NEARLY_WHITE


@contextlib.contextmanager
def opened(content: Any) -> Iterator[Image.Image]:
    too_large = f"the image has over {MAX_PIXELS:,} pixels, which is the limit. Shrink it."
    try:
        with (
            content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file,
            warnings.catch_warnings(action="ignore"),
            Image.open(file, formats=_FORMATS) as image,
        ):
            if math.prod(image.size) > MAX_PIXELS:
                raise UnreadableError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise UnreadableError(too_large) from None
    except (UnreadableError, PermissionError, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise errors of many kinds
        raise UnreadableError("the image is missing or damaged. Replace or remove it.") from None


class ImageFiles(Source):
    """Reads some of a folder's images. A row's line number is its position in `names`.

    `names` are under `path`, and `levels` says which of their parts are the label and the client.
    """

    array_shape: tuple[int, ...]

    def __init__(self, path: Path, names: list[str], levels: dict[str, int]) -> None:
        self.path, self.names, self.levels = path, names, levels
        self.inputs, self.label, self.has_clients = {"x": ARRAY}, "folder", CLIENT in levels
        self.has_group, self.spare = GROUP in levels, {FILE: IMAGE_PATH}

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in self.names]

    def where(self, line: int) -> str:
        return text_of(self.path / self.names[line])

    def reject(self, line: int, reason: str) -> Reject:
        return Reject(self.where(line), None, reason, self.where(line))

    def blocks(self) -> Iterator[pa.Table]:
        self.counts.clear()
        step = max(BLOCK_BYTES // math.prod(self.array_shape), 1)
        depth = max(self.levels.values(), default=-1) + 2
        for start in range(0, len(self.names), step):
            names = self.names[start : start + step]
            parts = [name.split("/") for name in names]
            faults = {
                row: "the image lies beside the folders that name classes or clients. Move it in."
                for row, path_parts in enumerate(parts)
                if len(path_parts) < depth
            }
            cells = {
                role: [text_of(path_parts[min(level, len(path_parts) - 1)]) for path_parts in parts]
                for role, level in self.levels.items()
            }
            images = decode([self.path / name for name in names], self, faults)
            paths = list(map(text_of, names))
            columns = {ARRAY: images, **cells, KEY: paths, IMAGE_PATH: paths}
            yield self._block(columns, start + np.arange(len(names)), faults)


def open_images(root: Path, names: list[str], request: Request) -> list[Source]:
    """Opens images that lie in a folder for each class. `names` are their paths under `root`."""
    if not request.labelled:
        return image_sources(root, names, {CLIENT: 0} if request.client else {}, None, request)
    loose, names = [name for name in names if "/" not in name], [n for n in names if "/" in n]
    levels = _levels(root, names, request)
    sources = image_sources(root, names, levels, test_folder(names), request)
    if loose:
        note = f"Images in no class folder are left out: {len(loose):,}, as {loose[0]}."
        sources[0].notes = [note, *sources[0].notes]
    return sources


def image_sources(
    root: Path,
    names: list[str],
    levels: dict[str, int],
    test: str | None,
    request: Request,
    new_source: Callable[[list[str], dict[str, int]], ImageFiles] | None = None,
) -> list[Source]:
    """Returns sources for the images `names`, with those in the top folder `test` last."""
    if request.drop or request.time:
        raise InputError(f"{root} holds images, not columns. Leave out --drop and --time_column.")
    if request.client and not request.client_optional:
        check_choice(f"client column of the images in {root}:", request.client, ["client"])
    if request.key:
        check_choice(f"key of the images in {root}:", request.key.lower(), [FILE, "row"])
    if (request.group or "").lower() == "client" and CLIENT in levels:
        levels = {**levels, GROUP: levels[CLIENT]}
    elif request.needs_group:
        raise InputError(
            f"{root} holds images, and has no column {request.group!r}. Arrange it as "
            "person/class/image and pass --group_column client, or list the images and their "
            "people in a table, for --image."
        )

    main = [name for name in names if name.partition("/")[0].lower() != test]
    tested = [name for name in names if name.partition("/")[0].lower() == test]
    sample = [root / name for name in main[:: -(-len(main) // SAMPLE)]]
    shape, resized = choose_shape(sample, request.image_size)
    depth, depth_notes = choose_bit_depth(sample, request)
    new_source = new_source or functools.partial(ImageFiles, root)
    sources: list[Source] = []
    for origin, split in ((MAIN, main), (TEST_SPLIT, tested)):
        for start in range(0, len(split), _FILES_PER_SOURCE):
            source = new_source(split[start : start + _FILES_PER_SOURCE], levels)
            source.array_shape, source.bit_depth, source.origin = shape, depth, origin
            source.guesses_bit_depth = request.bit_depth is None
            sources.append(source)
    sources[0].notes = [*resized, *depth_notes]
    return sources


def has_splits(names: list[str]) -> bool:
    """Says whether the top folders are `train` and the like."""
    tops = {name.partition("/")[0].lower() for name in names}
    return "train" in tops and tops <= {"train", *_TEST_SPLITS}


def test_folder(names: list[str]) -> str | None:
    tops = {name.partition("/")[0].lower() for name in names} if has_splits(names) else ()
    return next((name for name in _TEST_SPLITS if name in tops), None)


def _levels(root: Path, names: list[str], request: Request) -> dict[str, int]:
    """Returns which levels of folders name the label and the client."""
    split = has_splits(names)
    depths = collections.Counter(name.count("/") - split for name in names)
    depth = max(depths, key=depths.__getitem__, default=0)
    if depth < 1:
        raise InputError(
            f"The images of {root} are in no class folders. Arrange them as class/image, or as "
            "client/class/image."
        )
    if request.client and depth < 2 and not request.client_optional:
        raise InputError(f"{root} has no client folders. Arrange it as client/class/image.")
    return {CLIENT: int(split), LABEL: split + 1} if depth > 1 else {LABEL: int(split)}
