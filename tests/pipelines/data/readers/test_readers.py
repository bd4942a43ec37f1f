import contextlib
import dataclasses
import datetime
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_models.base.errors import InputError
from pipelines.data.options import FileOptions
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import FAULT, KEPT, LABEL, LINE, Request, input_names
from pipelines.data.schema import columns, parsers
from pipelines.data.unlabelled import read_unlabelled
from support import files

ROWS = files.clinic_rows(30)
REQUEST = Request(label="outcome", client="clinic")


def read(path, request=REQUEST, decimal=None, date_order=None):
    """As partition would type the columns, and as predict then reads them."""
    source = open_sources(path, request)[0]
    names = source.inputs.values()
    profiles = columns.merge_profiles(
        [columns.profile_block(b, names) for b in source.good_blocks()]
    )
    dates = {"date": {"type": "number", "date_order": "unknown"}}
    features = [
        {
            "column": column,
            "input": name,
            "type": profiles[name].kind,
            **dates.get(profiles[name].kind, {}),
        }
        for column, name in source.inputs.items()
    ]
    manifest = files.manifest_of(features)
    options = dataclasses.replace(request.options, decimal=decimal, date_order=date_order)
    table, _ = read_unlabelled(path, manifest, request.client, options, keep=(source.label,))
    table = table.rename_columns({KEPT + source.label: LABEL})  # the labels as they were typed
    return {
        name: list(map(str, cells)) for name, cells in table.drop_columns(LINE).to_pydict().items()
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
    "? for a category": ([[*row[:3], row[3] or "?", row[4]] for row in ROWS], {}),
    "a margin": ([[*[""] * 6, *row] for row in ROWS], {}),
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
        (["f", "40"], "line 9: the row has 2 cells"),
        (["f", "40", "1", "east", ""], "line 9: the row has no label"),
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


def test_several_totals_are_values_and_finding_them_counts_nothing_twice(tmp_path):
    total = ["Total", "9", "9", "", "9"]
    path = files.write_csv(tmp_path / "in.csv", [*ROWS[:3], [], total, *ROWS[3:], total])
    (source,) = open_sources(path, REQUEST)
    assert sum(map(len, source.good_blocks())) == 32
    assert source.counts == {"Empty rows are skipped": 1}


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


@pytest.mark.parametrize("suffix", [*files.SUFFIXES, *(f"{s}.gz" for s in files.SUFFIXES)])
def test_every_format_reads_as_the_csv(suffix, tmp_path):
    saved = files.write_table(tmp_path / f"saved{suffix}", files.typed_clinic_rows(30))
    assert read(saved) == read(files.write_csv(tmp_path / "clean.csv", ROWS))


def test_a_glob_or_a_folder_of_mixed_files_reads_as_one(tmp_path):
    header, *rows = files.typed_clinic_rows(30)
    files.write_table(tmp_path / "in" / "a.csv.gz", [header, *rows[:20]])
    files.write_table(tmp_path / "in" / "b" / "c.parquet", [r[::-1] for r in [header, *rows[20:]]])
    clean = read(files.write_csv(tmp_path / "clean.csv", ROWS))
    assert read(tmp_path / "in" / "**" / "*.*") == clean
    for stray in ("README.txt", ".a.csv", "_SUCCESS"):
        (tmp_path / "in" / stray).write_text("!")
    assert read(tmp_path / "in") == clean


def test_a_files_name_or_its_folder_may_give_the_client(tmp_path):
    for site in ("a%2Fb", "c"):
        files.write_table(tmp_path / f"site={site}" / "rows.parquet", [["x", "y"], [1, 2]])
    assert read(tmp_path, Request(client="Site"))["_client"] == ["a/b", "c"]
    assert read(tmp_path, Request(client="file"))["_client"] == ["site=a%2Fb/rows", "site=c/rows"]


def test_a_workbook_with_a_title_a_margin_and_several_sheets(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = "Exported on Friday"
    sheet, other = book.create_sheet("Results"), book.create_sheet("Old")
    for row in [["Results, 2026"], [], *files.typed_clinic_rows(30)]:
        sheet.append([None, *row])
    sheet["J9"] = "ask the ward"
    for row in files.typed_clinic_rows(3):
        other.append(row)
    book.save(tmp_path / "in.xlsx")
    assert read(tmp_path / "in.xlsx") == read(files.write_csv(tmp_path / "clean.csv", ROWS))
    (old,) = open_sources(
        tmp_path / "in.xlsx", Request(label="outcome", options=FileOptions(sheet="Old"))
    )
    assert sum(map(len, old.blocks())) == 3


def test_nested_fields_and_vectors_become_columns(tmp_path):
    rows = [["v", "in", "label"], [[1, 2.5], {"a": True}, 7], [[3, 4], {"a": None}, 8]]
    expected = {
        "_label": ["7", "8"],
        "v_0": ["1.0", "3.0"],
        "v_1": ["2.5", "4.0"],
        "in_a": ["true", ""],
    }
    for name in ("in.jsonl", "in.parquet"):
        assert read(files.write_table(tmp_path / name, rows), Request()) == expected


MOMENTS = [datetime.datetime(2024, 2, 1, 15, 30), datetime.datetime(1999, 12, 31)]


def days(moments):
    return [
        str(float(np.float32((m - datetime.datetime(1970, 1, 1)).total_seconds() / 86400)))
        for m in moments
    ]


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d-%b-%Y %H:%M",
        "%A, %B %d, %Y %H:%M",
    ],
)
def test_a_date_is_its_days_since_1970_however_it_is_spelled(spelling, tmp_path):
    rows = [["day", "y"], *([moment.strftime(spelling), 1] for moment in MOMENTS), ["NA", 1]]
    assert read(files.write_csv(tmp_path / "in.csv", rows), Request())["day"] == [
        *days(MOMENTS),
        "nan",
    ]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_a_formats_own_dates_are_the_same_days(suffix, tmp_path):
    path = files.write_table(tmp_path / f"in{suffix}", [["day", "y"], *([m, 1] for m in MOMENTS)])
    assert read(path, Request())["day"] == days(MOMENTS)


def test_eight_digits_can_be_a_date_also_when_stored_as_a_number():
    for cells in (["19700103", "7"], [19700103.0, 7.0]):
        np.testing.assert_array_equal(parsers.parse(pa.array(cells), "day_first"), [2, np.nan])


@given(st.datetimes(datetime.datetime(1000, 1, 1)), st.integers(-23 * 60, 23 * 60))
def test_dates_with_zones_agree_with_pythons(moment, minutes):
    zoned = moment.replace(tzinfo=datetime.timezone(datetime.timedelta(minutes=minutes)))
    (found,) = parsers.parse(pa.array([zoned.isoformat()]), "day_first")
    assert found == pytest.approx(zoned.timestamp() / 86400, abs=1e-7)


def test_a_date_that_reads_two_ways_needs_an_option_and_one_that_never_was_is_bad(tmp_path):
    path = files.write_csv(tmp_path / "in.csv", [["day", "y"], *[["01/02/2024", 1]] * 5])
    with pytest.raises(InputError, match=r"line 2: '01/02/2024'.*--date_order"):
        read(path, Request())
    assert read(path, Request(), date_order="month_first")["day"][:1] == days(
        [datetime.datetime(2024, 1, 2)]
    )
    path.write_text(path.read_text() + "30/02/2024,1\n")
    with pytest.raises(InputError, match="line 7: '30/02/2024' is not a date"):
        read(path, Request(), date_order="day_first")


@pytest.mark.parametrize(
    "keys",
    [
        "X Y",
        "images labels",
        "data target",
        "arr_0 arr_1",
        "train_images train_labels",
        "X_train y_train",
        "trainX trainY",
    ],
)
def test_an_npz_under_the_usual_names_with_channels_first_and_one_hot_labels(
    keys, tmp_path, random
):
    x = random.integers(256, size=(4, 3, 5, 6), dtype=np.uint8)
    np.savez(
        tmp_path / "in.npz", **dict(zip(keys.split(), (x, np.eye(3)[[2, 0, 1, 2]]), strict=True))
    )
    (source,) = open_sources(tmp_path / "in.npz", Request())
    (block,) = source.good_blocks()
    assert (source.array_shape, block[LABEL].to_pylist()) == ((5, 6, 3), ["2", "0", "1", "2"])
    assert block["inputs"][1].as_py() == x[1].transpose(1, 2, 0).tobytes()


def test_a_damaged_record_is_a_bad_row_and_the_next_is_read(tmp_path):
    path = files.write_table(
        tmp_path / "in.tfrecord", [["a", "y"], ["one", 1], ["two", 2], ["six", 6]]
    )
    path.write_bytes(path.read_bytes().replace(b"two", b"too"))
    (block,) = open_sources(path, Request())[0].blocks()
    assert block[FAULT].is_valid().to_pylist() == [False, True, False]


WORDS = st.text("ab,;|\"'\t\n é€", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=8), st.sampled_from(files.SUFFIXES))
def test_rows_come_back_whole_once_and_in_order(tmp_path_factory, rows, suffix):
    path = files.write_table(
        tmp_path_factory.getbasetemp() / f"rows{suffix}", [("a", "label"), *rows]
    )
    (block,) = open_sources(path, Request())[0].good_blocks()
    assert list(zip(block["a"].to_pylist(), block[LABEL].to_pylist(), strict=True)) == rows


def read_or_refuse(path):
    with contextlib.suppress(InputError):
        for source in open_sources(path, Request()):
            for block in source.good_blocks():
                assert all(block[LABEL].to_pylist())
                columns.profile_block(block, () if source.array_shape else source.inputs.values())


@given(st.binary(max_size=60) | st.text('ab,;"\n1./ \0{}[]:', max_size=40).map(str.encode))
@pytest.mark.parametrize("suffix", [*files.SUFFIXES, ".npz"])
def test_arbitrary_bytes_give_whole_rows_or_a_message(tmp_path_factory, suffix, content):
    path = tmp_path_factory.getbasetemp() / f"arbitrary{suffix}"
    path.write_bytes(b"a,label\n" * (len(content) % 2) + content)
    read_or_refuse(path)


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["a", "A", "label", "", "\ud800"]),
            st.recursive(
                st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
                st.lists,
                max_leaves=3,
            ),
        ),
        max_size=4,
    )
)
def test_arbitrary_json_gives_whole_rows_or_a_message(tmp_path_factory, records):
    path = tmp_path_factory.getbasetemp() / "arbitrary.jsonl"
    path.write_text("\n".join(map(json.dumps, [{"a": 1, "label": 1}, *records])))
    read_or_refuse(path)


@pytest.mark.parametrize("suffix", [*files.SUFFIXES, ".csv.gz", ".npz", ".png", ".jpg", ".tif"])
def test_a_damaged_file_gives_whole_rows_or_a_message(suffix, tmp_path, random):
    path = target = tmp_path / f"in{suffix}"
    if suffix == ".npz":
        np.savez(path, x=np.ones((3, 2)), y=[1, 2, 3])
    elif suffix in (".png", ".jpg", ".tif"):
        path, target = (
            files.write_image(tmp_path / "a" / path.name, np.eye(9, dtype=np.uint8)),
            tmp_path,
        )
    else:
        files.write_table(path, [["a", "b", "label"], [1, "x", 1], [2.5, "y", 2]])
    whole = path.read_bytes()
    for turn in range(40):
        content = np.frombuffer(whole, np.uint8).copy()
        content[random.integers(len(content), size=2)] = random.integers(256, size=2)
        path.write_bytes(content[: None if turn % 4 else random.integers(len(content))])
        read_or_refuse(target)
