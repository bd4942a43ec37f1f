"""Files that could be read in a wrong way give the values meant, or a message with the cause."""

import unicodedata

import numpy as np
import openpyxl
import pytest

import pipelines
from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES, Dataset
from pipelines.data.options import FileOptions
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import LABEL, Request, count_notes
from pipelines.data.unlabelled import read_unlabelled
from support import files
from tfx_artifacts.export.saved_model import Export


def read(path, label=None, **options):
    """Returns the columns as they stand in the file, and the notes."""
    (source,) = open_sources(path, Request(label=label, options=FileOptions(**options)))
    (block,) = source.good_blocks()
    return block.to_pydict(), " ".join([*source.notes, *count_notes([(source, source.counts)])])


def write(path, text):
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def partition(path, **options):
    out = pipelines.partition(
        path, path.parent / "data", client_column="shop", server_share=0, **options
    )
    return Dataset(out)


def shops(path, cells):
    """Writes twelve rows, whose column `v` repeats `cells`."""
    rows = [["ab"[at // 6], cells[at % len(cells)], at % 5, "pq"[at % 2]] for at in range(12)]
    return files.write_table(path, [["shop", "v", "w", "y"], *rows])


def values(dataset):
    shares = [dataset.read(0, 1, share=share) for share in SHARES]
    order = np.argsort(np.concatenate([part.rows for part in shares]))
    return np.concatenate([part.inputs["v"] for part in shares])[order].tolist()


ROWS = "".join(f"{at}.5,{at % 4},{('cat', 'dog')[at % 2]}\n" for at in range(8))


def test_a_class_given_as_the_label_does_not_make_its_row_the_header(tmp_path):
    with pytest.raises(InputError, match=r"no column 'dog'\. That is a value of the column 'kind'"):
        read(write(tmp_path / "in.csv", "size,legs,kind\n" + ROWS), "dog")


def test_a_table_without_a_header_is_refused_or_read_whole(tmp_path):
    path = write(tmp_path / "in.csv", ROWS)
    for label in (None, "3", "cat"):
        with pytest.raises(InputError, match=r"line 1 looks like data.*--no_header"):
            read(path, label)
    assert read(path, "3", no_header=True)[0][LABEL] == ["cat", "dog"] * 4


def test_skipped_rows_are_counted(tmp_path):
    path = write(tmp_path / "in.csv", f"Pets\nMay\nsize,legs,y\n{ROWS},,\n{ROWS}")
    columns, notes = read(path)
    assert len(columns[LABEL]) == 16
    assert "above the header are skipped: 2" in notes and "Empty rows are skipped: 1" in notes


def test_stray_quotes_in_a_tsv_do_not_join_rows(tmp_path):
    notes = ['"so it began', "and went on", 'a 5" nail', "the end"]
    path = write(tmp_path / "in.tsv", "y\tnote\n" + "".join(f"a\t{n}\n" for n in notes))
    assert read(path)[0]["note"] == notes


def test_a_column_named_twice_can_be_dropped(tmp_path):
    path = write(tmp_path / "in.csv", "a,b,a,y\n1,2,3,p\n4,5,6,q\n")
    assert open_sources(path, Request(drop=("a",)))[0].inputs == {"b": "b"}


WESTERN = ["é", "Größe", "Ærø", "£5", "São João", "naïve — “so”", "Þórður", "20°", "µ", "É", "Ñ"]
ENCODED = [
    *((word, "cp1252") for word in WESTERN),
    *(
        (word, encoding)
        for word in ["plain", *WESTERN, "да", "猫", "上海", "🙂"]
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    ),
]


def test_unicode_and_windows_text_is_read_without_an_option(tmp_path):
    def labels(word, encoding):
        text = f"size,y\r\n1,p\r\n2,{word}\r\n3,{word}\r\n"
        try:
            return read(write(tmp_path / "in.csv", text.encode(encoding)))[0][LABEL]
        except InputError as error:
            return error

    assert [(w, e, got) for w, e in ENCODED if (got := labels(w, e)) != ["p", w, w]] == []


def test_the_first_accent_may_come_late(tmp_path):
    text = "size,y\n" + "1,plain plain plain plain plain\n" * 10_000 + "2,crème\n"
    assert read(write(tmp_path / "in.csv", text.encode("cp1252")))[0][LABEL][-1] == "crème"


def test_another_code_page_needs_the_option(tmp_path):
    path = write(tmp_path / "in.csv", "size,y\n1,γάτος\n2,σκύλος\n".encode("cp1253"))
    with pytest.raises(InputError, match="--encoding"):
        read(path)
    assert read(path, encoding="cp1253")[0][LABEL] == ["γάτος", "σκύλος"]


@pytest.mark.parametrize("order", [1, -1])
def test_two_encodings_in_one_file_are_refused(order, tmp_path):
    lines = ["1,crème\n".encode(encoding) for encoding in ("utf-8", "cp1252")][::order]
    with pytest.raises(InputError, match=r"line 3.*--encoding"):
        read(write(tmp_path / "in.csv", b"".join([b"size,y\n", *lines])))


@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        (["-€4.20", "(1.50)", "€3", "2.25-"], [-4.2, -1.5, 3, -2.25]),
        (["25%", "0.5", "150%"], [0.25, 0.5, 1.5]),
    ],
)
def test_signs_and_percentages_give_the_numbers_meant(cells, meant, tmp_path):
    found = values(partition(shops(tmp_path / "in.csv", cells)))
    assert found[: len(meant)] == pytest.approx(meant)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2.400", "750"], "line 2: '2.400'.*--decimal"),
        (["25%", "40"], "percentages and plain numbers"),
        (["1.5", "<0.1", "2.5"], "line 3: '<0.1' is not a finite number"),
    ],
)
def test_a_number_that_may_be_meant_otherwise_is_named(cells, message, tmp_path):
    with pytest.raises(InputError, match=message):
        partition(shops(tmp_path / "in.csv", cells))


def test_merged_cells_give_the_value_shown_and_an_unsaved_formula_is_a_bad_row(tmp_path):
    path = files.write_table(tmp_path / "in.xlsx", [["v", "y"], [7, "p"], [None, "q"], [9, "p"]])
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("A2:A3")
    book.save(path)
    assert read(path)[0]["v"] == [7, 7, 9]
    book.active["A4"] = "=A2+2"
    book.save(path)
    with pytest.raises(InputError, match="row 4: the formula in the column 'v' has no saved"):
        read(path)


def test_a_model_gets_one_value_however_a_percentage_or_a_code_was_saved(tmp_path):
    path = shops(tmp_path / "in.csv", ["10%", "35%", "60%"])
    manifest = partition(path, categorical="w").manifest
    book = openpyxl.Workbook()
    book.active.append(["v", "w"])
    book.active.append([0.35, 3.0])
    book.active["A2"].number_format = "0%"
    book.save(tmp_path / "new.xlsx")
    for new in (tmp_path / "new.xlsx", write(tmp_path / "new.csv", "v,w\n35%,3.0\n")):
        table, _ = read_unlabelled(new, manifest)
        assert (table["v"][0].as_py(), table["w"][0].as_py()) == (pytest.approx(0.35), "3")


def test_equal_labels_are_one_class_and_others_can_be_renamed(tmp_path):
    labels = ["2", "2.0", "é", unicodedata.normalize("NFD", "é"), "two", "2.00"]
    rows = [["shop", "v", "y"], *(["ab"[at // 6], at % 5, labels[at % 6]] for at in range(12))]
    dataset = partition(files.write_csv(tmp_path / "in.csv", rows), rename_labels="two=2")
    assert dataset.classes == ["2", "é"]


def test_a_test_split_with_other_labels_is_refused(tmp_path):
    shops(tmp_path / "in" / "train.csv", [1, 2, 3])
    write(tmp_path / "in" / "test.csv", "v,w,y\n1,2,p.\n2,3,q.\n")
    with pytest.raises(InputError, match="No label of the test split occurs in training"):
        partition(tmp_path / "in")


def test_an_export_keeps_what_is_needed_to_read_percentages(tmp_path):
    data = partition(shops(tmp_path / "in.csv", [f"{5 * n}%" for n in range(12)])).path
    pipelines.train(data, tmp_path / "run", method="fedavg", rounds=1, pretrain_steps=0)
    export = Export(pipelines.export(tmp_path / "run", tmp_path / "model"))
    table, _ = read_unlabelled(write(tmp_path / "new.csv", "v,w\n35%,3\n"), export.manifest)
    assert table["v"].to_pylist() == pytest.approx([0.35])


@pytest.mark.parametrize(
    ("known", "meant"), [({}, 35), ({"magnitude": 40}, 35), ({"magnitude": 0.4}, 0.35)]
)
def test_a_model_that_does_not_say_gets_percentages_by_size_and_codes_as_typed(
    known, meant, tmp_path
):
    features = [
        {"column": "v", "input": "v", "type": "number", **known},
        {"column": "w", "input": "w", "type": "category"},
    ]
    path = write(tmp_path / "new.csv", "v,w\n35%,3.0\n")
    table, _ = read_unlabelled(path, files.manifest_of(features))
    assert (table["v"][0].as_py(), table["w"][0].as_py()) == (pytest.approx(meant), "3.0")


def test_a_repeated_header_is_not_taken_for_data(tmp_path):
    with pytest.raises(InputError, match="Unknown column"):
        read(write(tmp_path / "in.csv", "a,b\n1,2\n" * 9), "c")
