"""Small clients share files, and read as if each had its own."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

import pipelines
from pipelines.data import parts
from pipelines.data.dataset import ROW, Dataset
from pipelines.data.parts import PART, PartReader, part_path

SIZES = [3, 1, 6, 40, 2, 9, 1, 5, 5, 1, 1]  # of nine clients, and of two of the server's parts
OWNERS = np.random.default_rng(0).permutation(np.repeat(range(len(SIZES)), SIZES))
PACKS = [(0, 3), (4, 2), (6, 3)]


@pytest.fixture
def spans(tmp_path, monkeypatch):
    """Writes rows of 24 bytes into files that hold 11 of them."""
    monkeypatch.setattr(parts, "_PACK_BYTES", 24 * 11)
    monkeypatch.setattr(parts, "_COLUMN_BYTES", 0)
    rows = np.arange(len(OWNERS))
    table = pa.table({"text": [f"{row:04}" for row in rows], PART: OWNERS, ROW: rows})
    files = dict(parts.packed(table, clients=9))
    for span, held in files.items():
        parts.write(tmp_path, span, iter([held]))
    return [*files]


def test_packs_are_filled_with_small_clients_and_never_with_the_servers_rows(spans):
    assert spans == [(0, 3), (3, 1), (4, 2), (6, 3), (9, 1), (10, 1)]


def test_a_long_text_counts_by_its_length():
    table = pa.table({"text": ["a", "b" * 2**16, None, "d"], PART: range(4)})
    assert [span for span, _ in parts.packed(table, clients=4)] == [(0, 1), (1, 1), (2, 2)]


@pytest.mark.parametrize("asked", [[5], [*range(11)], [8, 0, 2, 2, 3, 9, 7, 4, 6], [0, 2, 1, 4]])
def test_parts_are_read_in_the_order_that_was_asked_for(asked, spans, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_BYTES_AT_ONCE", 200)
    table = pa.concat_tables(PartReader(tmp_path, PACKS).row_groups(asked))
    assert table.column_names == ["text", ROW]
    assert table[ROW].to_pylist() == [row for n in asked for row in np.flatnonzero(n == OWNERS)]


def test_scattered_parts_are_not_all_unpacked_at_once(spans, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_BYTES_AT_ONCE", 250)
    assert [*map(len, PartReader(tmp_path, PACKS).row_groups([0, 4, 6]))] == [3 + 2, 1]


def test_only_the_latest_packs_are_kept(spans, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_CACHE_BYTES", 400)
    reader = PartReader(tmp_path, PACKS)
    assert len(pa.concat_tables(reader.row_groups([0, 4, 6]))) == 6
    shutil.rmtree(tmp_path / "parts")
    assert len(next(reader.row_groups([7]))) == 5
    with pytest.raises(pipelines.InputError, match="missing or damaged"):
        next(reader.row_groups([1]))


@pytest.mark.parametrize(
    ("listed", "part"), [([], 0), ([(0, 2)], 1), ([(0, 4)], 3), ([(3, 2)], 3), ([(1, 2)], 1)]
)
def test_a_file_with_other_parts_than_are_listed_is_damaged(listed, part, spans, tmp_path):
    with pytest.raises(pipelines.InputError, match=r"\.parquet is missing or damaged"):
        next(PartReader(tmp_path, listed).row_groups([part]))


def test_a_flipped_bit_is_found_in_a_pack_and_in_a_part(clinics, tmp_path):
    dataset = Dataset(shutil.copytree(clinics, tmp_path / "copy"))
    clients = len(dataset.clients)
    assert dataset.manifest["packs"] == [[0, clients]]
    for first, part in (0, clients - 1), (clients, clients):
        content = bytearray((path := part_path(dataset.path, first)).read_bytes())
        content[60] ^= 1
        path.write_bytes(content)
        with pytest.raises(pipelines.InputError, match=f"{path.name} is missing or damaged"):
            dataset.read(part)
