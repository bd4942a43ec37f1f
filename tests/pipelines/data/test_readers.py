import contextlib

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_models.options import InputError
from pipelines.data import columns
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import LINE, Request, input_names
from support import files

ROWS = files.clinic_rows(30)
REQUEST = Request(label="outcome", client="clinic")


def read(path, request=REQUEST, decimal=None):
    (source,) = open_sources(path, request)
    table = pa.concat_tables(source.blocks())
    numeric = {name: own for name, own in columns.profile_block(table).items() if own.is_numeric}
    typed = columns.typed(table, columns.number_styles(source, numeric, decimal))
    return {
        name: [str(cell) for cell in cells]
        for name, cells in typed.drop_columns(LINE).to_pydict().items()
    }


def each_cell(change):
    return [ROWS[0], *([change(cell) for cell in row] for row in ROWS[1:])]


SAVED = {
    "byte-order mark": (ROWS, {"encoding": "utf-8-sig"}),
    "UTF-16 with tabs": (ROWS, {"encoding": "utf-16", "delimiter": "\t"}),
    "Windows": (ROWS, {"encoding": "cp1252"}),
    "old Mac": (ROWS, {"lineterminator": "\r"}),
    "decimal commas": (each_cell(lambda cell: cell.replace(".", ",")), {"delimiter": ";"}),
    "quoted decimal commas": (each_cell(lambda cell: cell.replace(".", ",")), {}),
    "spaces": (each_cell(lambda cell: f" {cell} "), {"delimiter": "|"}),
    "titles": ([["Results, 2026"], ["Printed", "", "", "", ""], [], *ROWS], {}),
    "empty rows": ([*ROWS[:5], [], [""] * 5, *ROWS[5:], []], {}),
    "capitals": ([[name.upper() for name in ROWS[0]], *ROWS[1:]], {}),
    "saved index": ([[at or "", *row, ""] for at, row in enumerate(ROWS)], {}),
    "NA": ([[*row[:2], row[2] or "NA", *row[3:]] for row in ROWS], {}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(name, tmp_path):
    rows, dialect = SAVED[name]
    clean = read(files.write_csv(tmp_path / "clean.csv", ROWS))
    assert clean["dose"][:2] == [
        "nan",
        str(float(pa.scalar(float(ROWS[2][2]), pa.float32()).as_py())),
    ]
    assert read(files.write_csv(tmp_path / "saved.csv", rows, **dialect)) == clean


def test_a_quoted_line_break_stays_in_its_cell(tmp_path):
    (tmp_path / "in.csv").write_text('note,label\n"two\nlines",a\none,b\n')
    assert read(tmp_path / "in.csv", Request())["note"] == ["two\nlines", "one"]


def test_a_number_that_reads_two_ways_needs_evidence_or_an_option(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("pay;label\n1.250;a\n900;b\n")
    with pytest.raises(InputError, match=r"line 2: '1.250'.*--decimal"):
        read(path, Request())
    assert read(path, Request(), "point")["pay"] == ["1.25", "900.0"]
    path.write_text("pay;rate;label\n1.250;0,5;a\n900;1;b\n")
    assert read(path, Request())["pay"] == ["1250.0", "900.0"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["f", "40"], "line 9 has 2 cells"),
        (["f", "40", "1", "east", ""], "line 9 has no label"),
        (["f", "forty", "1", "east", "ill"], r"line 9: 'forty' is not a finite number.*Age"),
        (["f", "1e99", "1", "east", "ill"], "line 9: '1e99'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(files.write_csv(tmp_path / "in.csv", [*ROWS[:8], row, *ROWS[8:]]))


def test_a_last_row_of_totals_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 32 looks like a row of totals"):
        read(files.write_csv(tmp_path / "in.csv", [*ROWS, ["Total", "9", "9", "", "9"]]))


def test_input_names_are_distinct_identifiers():
    names = input_names(["Größe", "a b", "a.b", "class", "2nd", "年龄", "experts"])
    assert list(names.values()) == [
        "groe",
        "a_b",
        "a_b_",
        "class_",
        "column_2nd",
        "column_6",
        "experts_",
    ]


@given(
    st.binary(max_size=60) | st.text('ab,;"\n1. \0', max_size=40).map(str.encode),
    st.sampled_from(["csv", "npz"]),
)
def test_arbitrary_bytes_give_whole_rows_or_a_message(tmp_path_factory, content, suffix):
    path = tmp_path_factory.getbasetemp() / f"arbitrary.{suffix}"
    path.write_bytes(b"a,label\n" * (len(content) % 2) + content)
    with contextlib.suppress(InputError):
        for source in open_sources(path, Request()):
            assert all(all(block["_label"].to_pylist()) for block in source.blocks())
