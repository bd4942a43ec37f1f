"""The time and peak memory of `fedweave partition`, on made-up data or on a file.

python benchmarks/partition_scale.py runner|rows|clients|open|images
python benchmarks/partition_scale.py file fashion_mnist.npz --scheme labels:4 --clients 100
"""

import random
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from harness import FEDWEAVE, measure

EMPTY_PIPELINE = """
import apache_beam as beam, pipelines.data.job.stage
with beam.Pipeline("FnApiRunner") as pipeline:
    pipeline | beam.Create([(0, 0)]) | beam.GroupByKey()
"""
READ_TEN = """
import pathlib, sys
from pipelines.data.dataset import Dataset
dataset = Dataset(pathlib.Path(sys.argv[1]))
numbers = dataset.numbers("train")
for number in numbers[:: len(numbers) // 10][:10]:
    print(dataset.clients[number]["id"], dataset.read(number))
"""


def table(folder: Path, rows: int) -> Path:
    """Writes rows of ten numbers, two categories, a date and one of ten labels."""
    draw, path = random.Random(0), folder / f"{rows}.csv"
    with path.open("w") as file:
        print(*(f"x{column}" for column in range(10)), "ward,kind,day,label", sep=",", file=file)
        for _ in range(rows):
            numbers = (f"{draw.gauss():.4f}" for _ in range(10))
            day = f"2025-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}"
            print(
                *numbers, *draw.choices("abcdef", k=2), day, draw.randrange(10), sep=",", file=file
            )
    return path


def images(folder: Path, thousands: int) -> Path:
    """Writes images of 32×32×3, of which one client holds 99%."""
    draw, path, rows = np.random.default_rng(0), folder / f"{thousands}.npz", 1000 * thousands
    np.savez(path, y=np.arange(rows) % 10, site=np.arange(rows) % 100 == 0)
    with (
        zipfile.ZipFile(path, "a") as archive,
        archive.open("x.npy", "w", force_zip64=True) as file,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (rows, 32, 32, 3)}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(thousands):
            file.write(draw.bytes(1000 * 32 * 32 * 3))
    return path


def timed(title: str, *command: object) -> float:
    seconds, peak = measure(*command)
    print(f"{title}: {seconds:.1f} s, {peak} MB at the peak", flush=True)
    return seconds


def partition(title: str, file: Path, *flags: object) -> float:
    return timed(title, FEDWEAVE, "partition", file, "--out", file.with_name(title), *flags)


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    match sys.argv[1:]:
        case ["runner"]:
            timed("an empty pipeline", sys.executable, "-c", EMPTY_PIPELINE)
        case ["rows"]:
            a, b = (partition(f"{n:,} rows", table(scratch, n)) for n in (10**5, 10**6))
            print(f"{b / a:.1f} times as long")
        case ["clients"]:
            a, b = (
                partition(f"{n:,} clients", table(scratch, 50 * n), "--clients", n)
                for n in (10**3, 10**4)
            )
            print(f"{b / a:.1f} times as long")
        case ["open"]:
            held_out = ("--unseen_clients", 0, "--validation_clients", 0)
            partition("100,000 clients", table(scratch, 10**6), "--clients", 10**5, *held_out)
            timed("reading ten", sys.executable, "-c", READ_TEN, scratch / "100,000 clients")
        case ["images"]:
            for n in (50, 250):
                partition(f"{1000 * n:,} images", images(scratch, n), "--client_column", "site")
        case ["file", *words]:
            timed("partition", FEDWEAVE, "partition", "--out", scratch, *words)
        case _:
            sys.exit(__doc__)
