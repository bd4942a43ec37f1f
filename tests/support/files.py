"""Small input files."""

import csv
import gzip
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_digits

HEADER = ["clinic", "Age (years)", "dose", "ward", "outcome"]
CLINICS = ["007", "7", "NA", "a/b", "Zürich", *"fghijkl"]


def manifest_of(features):
    """Returns the least that a model's manifest must say for a file to be read for it."""
    task = {"kind": "classification", "names": ["ill", "well"]}
    return {"features": features, "task": task, "classes": task["names"], "decimal_commas": False}


def clinic_rows(count=600, seed=0):
    random = np.random.default_rng(seed)
    rows = [HEADER]
    for at in range(count):
        clinic = at % len(CLINICS)
        ill = random.random() < 0.15 + 0.06 * clinic
        age, dose = int(random.normal(45 + 20 * ill, 8)), f"{random.normal(2 + ill, 1):.2f}"
        ward = random.choice(["east", "west", "day, care", ""])
        rows.append(
            [CLINICS[clinic], str(age), dose if at % 7 else "", ward, "ill" if ill else "well"]
        )
    return rows


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_rows(stem, rows):
    """Writes a dict of arrays as an `.npz`, and a list of rows as a CSV file."""
    if not isinstance(rows, dict):
        return write_csv(stem.with_name(f"{stem.name}.csv"), rows)
    np.savez(path := stem.with_name(f"{stem.name}.npz"), **rows)
    return path


def write_table(path, rows):
    """In the format that its name says. Cells may be of any type, and None is missing."""
    if path.suffix == ".gz":
        plain = write_table(path.with_suffix(""), rows)
        path.write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    _WRITERS[path.suffix](path, rows)
    return path


def _records(rows):
    return [{n: c for n, c in zip(rows[0], row, strict=True) if c is not None} for row in rows[1:]]


def _write_excel(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


def _write_tfrecord(path, rows):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in _records(rows):
            example = tf.train.Example()
            for name, cell in record.items():
                kind = {int: "int64_list", float: "float_list"}.get(type(cell), "bytes_list")
                value = cell.encode() if isinstance(cell, str) else cell
                getattr(example.features.feature[name], kind).value.append(value)
            writer.write(example.SerializeToString())


_WRITERS = {
    ".csv": write_csv,
    ".tsv": lambda path, rows: write_csv(path, rows, delimiter="\t"),
    ".xlsx": _write_excel,
    ".parquet": lambda path, rows: pq.write_table(
        pa.table({name: [row[at] for row in rows[1:]] for at, name in enumerate(rows[0])}), path
    ),
    ".jsonl": lambda path, rows: path.write_text(
        "".join(json.dumps(record, default=str) + "\n" for record in _records(rows))
    ),
    ".tfrecord": _write_tfrecord,
}
SUFFIXES = list(_WRITERS)


def typed_clinic_rows(count):
    header, *rows = clinic_rows(count)
    return [header, *([a, int(b), float(c) if c else None, d or None, e] for a, b, c, d, e in rows)]


def write_image(path, pixels, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **settings)
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_digits(path):
    x, y = load_digits(return_X_y=True)
    x = (x.reshape(-1, 8, 8, 1) * 15).astype(np.uint8)
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    np.savez_compressed(
        path,
        x_train=x[:1500],
        y_train=y[:1500],
        x_test=x[1500:],
        y_test=y[1500:],
        class_names=names,
    )
    return path


def snapshot(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
