"""Reads masks, which give each pixel a class, and pairs a folder's masks with its images."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from keras_models.base.errors import InputError
from keras_models.tasks.registry import task_class
from pipelines.data.readers import pictures
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.pictures import ImageFiles, UnreadableError
from pipelines.data.readers.source import (
    CLIENT,
    FAULT,
    LABEL,
    LINE,
    MASK,
    Request,
    Source,
    array_column,
)

_FOLDERS = {"masks", "mask", "labels", "annotations", "segmentations"}
_IMAGE_FOLDERS = {"images", "image", "imgs"}
_ENDING = re.compile(r"[_. -](mask|seg|segmentation|label|gt)$", re.IGNORECASE)
_WHOLE_NUMBERS = "Give each pixel its class as a whole number from 0 to 255."


def mask_cells(masks: np.ndarray, faults: dict[int, str]) -> dict[str, pa.Array]:
    """Returns MASK, and the values that each mask has as its LABEL. It adds to `faults`."""
    with np.errstate(invalid="ignore"):
        pixels = masks.astype(np.uint8)
    for row in np.flatnonzero((pixels != masks).any(axis=(1, 2))).tolist():
        value = masks[row][pixels[row] != masks[row]][0]
        faults.setdefault(row, f"the mask has the value {value:g}. {_WHOLE_NUMBERS}")
    held = (np.flatnonzero(np.bincount(mask.ravel())) for mask in pixels)
    labels = pa.array(["|".join(map(str, values)) for values in held], pa.string())
    return {MASK: array_column(pixels), LABEL: labels}


def wants_masks(request: Request, are_there: bool) -> bool:
    """Says whether to read labels as masks. Without a task, that is if they are there."""
    return task_class(request.task).has_masks if request.task else are_there


def open_folder(root: Path, files: list[Path], request: Request) -> list[Source]:
    """Opens a folder's image `files`, with their masks if the task has any."""
    names = ["/".join(file.parts[len(root.parts) :]) for file in files]
    masks = {_key(name): name for name in names if _is_mask(name)}
    images = [name for name in names if not _is_mask(name)]
    is_paired = 2 * sum(_key(name) in masks for name in images) > len(images)
    if not wants_masks(request, is_paired):
        return pictures.open_images(root, names, request)
    if not (images and (is_paired or not request.labelled)):
        raise InputError(
            f"{root} has no masks for its images. Arrange them as images/NAME.png and "
            "masks/NAME.png, or as NAME.png and NAME_mask.png, in a folder for each client."
        )
    if len(masks) < len(names) - len(images):
        twin = next(name for name in names if _is_mask(name) and masks[_key(name)] != name)
        raise InputError(
            f"{root / twin} and {masks[_key(twin)]} are masks of one image. Join them."
        )
    if not request.labelled:
        sources = pictures.image_sources(root, images, _levels(images, request), None, request)
        unused = len(masks)
    else:
        test = pictures.test_folder(images)

        def source(names: list[str], levels: dict[str, int]) -> ImageFiles:
            return MaskedImageFiles(root, names, levels, [masks.get(_key(n)) for n in names])

        levels = _levels(images, request)
        sources = pictures.image_sources(root, images, levels, test, request, source)
        unused = len(masks.keys() - map(_key, images))
    if unused:
        sources[0].add_note(f"Masks that are not used: {unused:,}.")
    return sources


def _is_mask(name: str) -> bool:
    *folders, file = name.lower().split("/")
    return bool(_FOLDERS.intersection(folders) or _ENDING.search(Path(file).stem))


def _key(name: str) -> tuple[str, ...]:
    """Returns what an image's name and its mask's have in common."""
    *folders, file = name.split("/")
    kept = (folder for folder in folders if folder.lower() not in _FOLDERS | _IMAGE_FOLDERS)
    return *kept, _ENDING.sub("", Path(file).stem)


def _levels(images: list[str], request: Request) -> dict[str, int]:
    """Finds the level of folders that names the clients, if there is one."""
    first = int(pictures.has_splits(images))
    folders = enumerate(images[0].split("/")[:-1])
    levels = [n for n, folder in folders if n >= first and folder.lower() not in _IMAGE_FOLDERS]
    if request.client and not (levels or request.client_optional):
        raise InputError("The images are in no client folders. Arrange them as CLIENT/images/NAME.")
    return {CLIENT: levels[0]} if levels and (request.labelled or request.client) else {}


class MaskedImageFiles(ImageFiles):
    """Reads images with their `masks`, each of which has its image's size, or is None."""

    has_masks = True

    def __init__(
        self, path: Path, names: list[str], levels: dict[str, int], masks: list[str | None]
    ) -> None:
        super().__init__(path, names, levels)
        self.label, self._masks = "mask", masks

    @property
    def files(self) -> list[Path]:
        return [*super().files, *(self.path / name for name in self._masks if name)]

    def blocks(self) -> Iterator[pa.Table]:
        for block in super().blocks():
            lines, size = block[LINE].to_pylist(), self.array_shape[:2]
            masks = np.zeros([len(lines), *size], np.int32)
            faults = {row: fault for row, fault in enumerate(block[FAULT].to_pylist()) if fault}
            for row, line in enumerate(lines):
                try:
                    masks[row] = self._mask(line, size)
                except UnreadableError as error:
                    faults.setdefault(row, str(error))
            cells = {name: block[name] for name in block.column_names if name not in (LINE, FAULT)}
            yield self._block(cells | mask_cells(masks, faults), lines, faults)

    def _mask(self, line: int, size: tuple[int, ...]) -> np.ndarray:
        if not (name := self._masks[line]):
            raise UnreadableError("the image has no mask. Add one, or remove the image.")
        own, wanted = (pictures.shape_of(self.path / n) for n in (name, self.names[line]))
        what = f"its mask {text_of(name)}"
        if not (own and wanted):
            raise UnreadableError(f"{what} is damaged. Replace it.")
        if own[:2] != wanted[:2]:
            sizes = ("×".join(map(str, shape[:2])) for shape in (own, wanted))
            raise UnreadableError(
                "{} is {}, and the image {}. Give them one size.".format(what, *sizes)
            )
        with pictures.opened(self.path / name) as image:
            ImageOps.exif_transpose(image, in_place=True)
            pixels = np.asarray(image.resize((size[1], size[0]), Image.Resampling.NEAREST))
        if pixels.ndim == 2:
            return pixels
        channels = pixels.reshape(math.prod(size), -1)[:, : 3 if pixels.shape[2] > 2 else 1]
        if np.ptp(channels, axis=1).any():
            raise UnreadableError(f"{what} has colours. Save it in grey, or with a palette.")
        return pixels[..., 0]
