"""All that a curious coordinator has after a run at sites, and what it can work out from that."""

import collections
import contextlib
import itertools
import re
from unittest import mock

import numpy as np

from support import reconstructions as attack
from tff_algos.runtime.backends.sites import masking, wire

_NUMBER = re.compile(rb"-?\d+\.\d+(?:e[-+]?\d+)?")


def leaves(value):
    if isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from leaves(child)
    else:
        yield value


def floats_in(value):
    return [a for a in leaves(value) if isinstance(a, np.ndarray) and a.dtype.kind == "f"]


class Overheard:
    """What was seen while `listening` to a federation.

    Attributes:
        requests, answers: The decoded messages.
        sums: The totals that the coordinator unmasked, and each less one site's term.
        files: The bytes of each file in the coordinator's folders.
    """

    def __init__(self):
        self.requests, self.answers, self.sums, self.files = [], [], [], {}
        self._bytes, self._stored = [], []

    def read_messages(self, requests, answers):
        sent_before = collections.defaultdict(wire.RecentArrays)
        self.requests = [wire.decode(content, sent_before[site]) for site, content in requests]
        self.answers = [wire.decode(content) for _, content in answers]
        self._bytes += [content for _, content in (*requests, *answers)]

    def read_folders(self, folders):
        for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
            self.files[path] = content = path.read_bytes()
            if path.suffix == ".npz":
                with np.load(path) as stored:
                    self._stored.append([*stored.values()])
            elif path.suffix in (".json", ".csv", ".md", ".html"):
                self._stored.append(np.array(_NUMBER.findall(content), float))

    def texts_among(self, texts):
        """Returns those of the texts that some message or file holds, in any case."""
        contents = [content.lower() for content in (*self._bytes, *self.files.values())]
        return [text for text in texts if any(text.lower().encode() in c for c in contents)]

    def numbers(self, exact_only=False):
        """Returns every float that was seen. `exact_only` leaves out float32, such as weights."""
        everything = [*leaves([self.requests, self.answers, self.sums, self._stored])]
        arrays = [a for a in floats_in(everything) if not exact_only or a.dtype != np.float32]
        plain = [number for number in everything if isinstance(number, float)]
        return np.concatenate([plain, *map(np.ravel, arrays)])

    def numbers_among(self, values):
        """Returns those of the values that were seen as a number, or as the bytes of a float64."""
        seen, contents = np.abs(self.numbers()), [*self._bytes, *self.files.values()]
        return [
            value
            for value in values
            if np.any(np.abs(seen - abs(value)) < 2e-7 * abs(value))
            or any(np.float64(value).tobytes() in content for content in contents)
        ]

    def features(self):
        """Returns the columns' statistics, as the sites were last told them."""

        def find(value):
            if isinstance(value, dict) and "encoding" in value:
                yield value["dataset"]["features"]
            elif isinstance(value, dict):
                for child in value.values():
                    yield from find(child)

        return [found for request in self.requests for found in find(request)][-1]

    def encoded(self, header, rows):
        """Returns a table's rows as the model reads them."""
        columns = dict(zip(header, zip(*rows, strict=True), strict=True))
        numbers, flags, categories = [], [], []
        for feature in self.features():
            cells = np.array(columns[feature["column"]], str)
            if feature["type"] == "category":
                categories += [np.char.lower(cells) == name for name in feature["vocabulary"]]
                continue
            values = np.array([float(cell or feature["mean"]) for cell in cells])
            numbers.append(
                np.clip((values - feature["mean"]) / (feature["scale"] or np.inf), -10, 10)
            )
            flags += [cells == ""] * feature["flag_missing"]
        return np.array([*numbers, *flags, *categories], np.float32).T

    def layers(self, width):
        """Returns each distinct kernel and bias for that many inputs that the sites were sent."""
        found = (layer for request in self.requests for layer in _layers_in(request, width))
        return [*{kernel.tobytes(): (kernel, bias) for kernel, bias in found}.values()]

    def updates(self, width):
        """Returns each update of such a layer: seen, unmasked, or between two models."""
        seen = [layer for value in self.answers + self.sums for layer in _layers_in(value, width)]
        for before, after in itertools.combinations(self.layers(width), 2):
            if before[0].shape == after[0].shape and _are_relatives(before[0], after[0]):
                seen.append((after[0] - before[0], after[1] - before[1]))
        return [(kernel, bias) for kernel, bias in seen if kernel.any()]

    def guessed_rows(self, width):
        """Tries the reconstructions that need no search on every update and every class mean."""
        guesses = [np.zeros((0, width))]
        for update in self.updates(width):
            guesses += [attack.by_ratios(*update), attack.by_main_direction(*update)]
        layers = self.layers(width)[-8:]
        for value in self.answers + self.sums:
            for kernel, bias in layers:
                means = _class_means(floats_in(value), len(bias))
                guesses += [attack.by_inversion(m, kernel, bias) for m in (means, means**2)]
        return np.vstack(guesses)


def _layers_in(value, width):
    """Finds kernels that a bias follows, also in a stack of experts."""
    for kernel, bias in itertools.pairwise(floats_in(value)):
        if kernel.ndim > 1 and kernel.shape == (*bias.shape[:-1], width, *bias.shape[-1:]):
            units = kernel.shape[-1]
            yield from zip(kernel.reshape(-1, width, units), bias.reshape(-1, units), strict=True)


def _are_relatives(first, second):
    return np.linalg.norm(first - second) < np.linalg.norm(first)


def _class_means(arrays, units):
    """Returns the rows of each matrix of features, also divided by each vector of counts."""
    tables = [np.atleast_2d(a) for a in arrays if a.shape[-1:] == (units,) and a.ndim < 3]
    tables = [table for table in tables if len(table) < units and table.min() >= 0]
    means = [
        table[counts > 0] / counts[counts > 0, None]
        for table in tables
        for counts in (np.ones(len(table)), *map(np.atleast_1d, arrays))
        if counts.shape == table.shape[:1]
    ]
    return np.vstack([np.zeros((0, units)), *means])


@contextlib.contextmanager
def listening(federation, *folders):
    """Yields an `Overheard`, which is complete after the block. It also reads these folders."""
    heard, terms = Overheard(), {}
    first_request, first_answer = len(federation.requests), len(federation.answers)
    mask, unmask = masking.Masker.mask, masking.unmask

    def recording_mask(masker, *arguments):
        terms[masker._site, str(arguments[0])] = arguments[1:2]
        return mask(masker, *arguments)

    def recording_unmask(*arguments):
        heard.sums.append(total := unmask(*arguments))
        part, by_site = arguments[:2]
        for site in by_site if len(by_site) > 1 else ():  # a site can subtract its own term
            for term in terms.get((site, str(part)), ()):
                heard.sums.append([np.asarray(a - b) for a, b in zip(total, term, strict=True)])
        return total

    with (
        mock.patch.object(masking.Masker, "mask", recording_mask),
        mock.patch.object(masking, "unmask", recording_unmask),
    ):
        yield heard
    heard.read_messages(federation.requests[first_request:], federation.answers[first_answer:])
    heard.read_folders([federation.kit, *folders])
