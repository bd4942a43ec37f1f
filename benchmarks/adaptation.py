"""What `--adapt` gives FedAvg on small clients and with a stated label mix, and what it costs.

    python benchmarks/adaptation.py --data FOLDER --out runs [--datasets uci_har:2]

It takes the arguments of zero_shot.py, and shares its runs. Cells are points over FedAvg on unseen
clients, which are cut into pieces of a few rows that each count as a client. With --costs it
times the exports of the last dataset instead.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from study import header, row, with_interval
from zero_shot import Summary, argument_parser, runs

import pipelines
from pipelines.loading.encoder import stored_encoder
from pipelines.loading.trained_model import trained_model
from pipelines.runs.run import Run
from tfx_artifacts.export.saved_model import Export

PLAIN, ADAPTED = {"method": "fedavg"}, {"method": "fedavg", "adapt": True}
PIECE_ROWS = (5, 20)
_MAX_ROWS = 400  # of a client, for its pieces
_TIMED_ROWS, _REPEATS = (1000, 10_000), 15


def gains(plain: Summary, adapted: Summary) -> list[float]:
    """Returns the gains for single rows, for each size of piece, and for a stated mix."""
    run = Run(adapted["path"])
    dataset, encoder = run.dataset(), stored_encoder(run)
    models = [trained_model(Run(one["path"])) for one in (plain, adapted)]

    def traced(model: int, name: str) -> Callable[..., np.ndarray]:
        predict = tf.function(getattr(models[model].predictor, name), reduce_retracing=True)
        parameters = tf.nest.map_structure(tf.constant, models[model].parameters)
        return lambda *given: np.argmax(predict(parameters, *given)["probabilities"], axis=1)

    baseline, alone = traced(0, "each_row"), traced(1, "each_row")
    together, stated = traced(1, "zero_shot"), traced(1, "with_label_mix")

    def of_client(number: int) -> list[float]:
        inputs, y, _ = dataset.read(number)
        order = np.random.default_rng(number).permutation(len(y))
        x, y = tf.gather(encoder.encode_stored(inputs), order), y[order]
        mix = tf.constant(np.bincount(y, minlength=len(dataset.classes)), tf.float32)
        starts = functools.partial(range, 0, min(len(y), _MAX_ROWS))
        pieces = [np.hstack([together(x[at : at + n]) for at in starts(n)]) for n in PIECE_ROWS]
        before = baseline(x) == y
        return [
            np.mean(found == y[: len(found)]) - np.mean(before[: len(found)])
            for found in (alone(x), *pieces, stated(x, mix))
        ]

    return list(np.mean([*map(of_client, dataset.numbers("unseen"))], axis=0))


def print_gains(given: argparse.Namespace) -> None:
    header("clients", "partitions", "1 row", *(f"{n} rows" for n in PIECE_ROWS), "stated mix")
    for name in given.datasets.split(","):
        found = [*map(gains, runs(given, name, PLAIN), runs(given, name, ADAPTED))]
        row(
            name.partition(":")[0],
            len(found),
            *(with_interval(own, "+") for own in zip(*found, strict=True)),
        )


def print_costs(given: argparse.Namespace) -> None:
    """Prints the median CPU time of `zero_shot`. The two exports take turns."""
    name = given.datasets.split(",")[-1]
    paths = [runs(given, name, options)[0]["path"] for options in (PLAIN, ADAPTED)]
    with tempfile.TemporaryDirectory() as scratch:
        loaded = [Export(pipelines.export(one, Path(scratch, one.name))).load() for one in paths]
    dataset = Run(paths[0]).dataset()
    inputs = dataset.read(*dataset.numbers("unseen")).inputs
    header("rows", "plain, ms", "`--adapt`, ms")
    for count in _TIMED_ROWS:
        rows = {k: tf.constant(v[np.arange(count) % len(v)]) for k, v in inputs.items()}
        times: list[list[float]] = [[], []]
        for _ in range(_REPEATS):
            for model, own in zip(loaded, times, strict=True):
                started = time.process_time()
                model.signatures["zero_shot"](**rows)
                own.append(1000 * (time.process_time() - started))
        row(count, *(f"{statistics.median(own):.1f}" for own in times))


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--costs", action="store_true")
    arguments = parser.parse_args()
    (print_costs if arguments.costs else print_gains)(arguments)
