"""Small input files."""

import csv

import numpy as np
from sklearn.datasets import load_digits

HEADER = ["clinic", "Age (years)", "dose", "ward", "outcome"]
CLINICS = ["007", "7", "NA", "a/b", "Zürich", *"fghijkl"]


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
