import json

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import pipelines
from pipelines.cli.main import main
from pipelines.client_data import as_client_data
from pipelines.data import ReadDataset, ReadExamples, WriteDataset
from pipelines.data.dataset import SHARES, Dataset, labels_of
from pipelines.data.lists import split_cells
from pipelines.data.unlabelled import read_unlabelled
from pipelines.experiments.repeats import Repeat
from support import files

ROWS = 240
RANDOM = np.random.default_rng(0)
NUMBERS = np.round(RANDOM.normal([500, -2], [80, 0.5], (ROWS, 2)), 2)
NUMBERS[3::9, 1] = np.nan
FLAGS = (RANDOM.random((ROWS, 3)) < [0.2, 0.5, 0.7]).astype(float)
FLAGS[5] = np.nan
TAGS = ["art", "bio", "cs"]


def write(path, **columns):
    """Writes `columns` beside a site and a feature. NaN becomes an empty cell."""
    rows = [
        ["ab"[n % 2], n % 7, *(None if cell != cell else cell for cell in cells)]
        for n, cells in enumerate(zip(*columns.values(), strict=True))
    ]
    return files.write_table(path, [["site", "x", *columns], *rows])


def partition(file, **options):
    return Dataset(pipelines.partition(file, file.parent / "out", **options))


def stored_labels(dataset):
    """In the order of the input."""
    count = len(dataset.clients) + sum(len(pool["parts"]) for pool in dataset.pools.values())
    shares = [dataset.read(*range(count), share=share) for share in SHARES]
    order = np.argsort(np.concatenate([share.rows for share in shares]))
    return np.concatenate([share.labels for share in shares])[order]


def training_labels(dataset):
    parts = [*dataset.numbers("anchor", "train"), *dataset.pools["pretrain"]["parts"]]
    return dataset.read(*parts).labels.astype(float)


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    file = tmp_path_factory.mktemp("regression") / "in.csv"
    write(file, price=NUMBERS[:, 0].tolist(), slope=NUMBERS[:, 1].tolist())
    return partition(file, label=["Price", "slope"], client_column="site")


@pytest.fixture(scope="module")
def multilabel(tmp_path_factory):
    file = tmp_path_factory.mktemp("multilabel") / "in.csv"
    write(file, **{f"is_{tag}": flags.tolist() for tag, flags in zip(TAGS, FLAGS.T, strict=True)})
    return partition(file, label="is_*", drop="site", scheme="labels:2", clients=4, anchors=0)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    file = write(tmp_path_factory.mktemp("texts") / "in.csv", text=[f"é {n}" for n in range(40)])
    return partition(file, task="next_token", text="text", client_column="site")


def test_regression_keeps_the_users_units_and_fits_on_training_rows(regression):
    np.testing.assert_array_equal(stored_labels(regression), np.float32(NUMBERS))
    labels = training_labels(regression)
    assert regression.manifest["task"] == {
        "kind": "regression",
        "names": ["price", "slope"],
        "mean": pytest.approx(np.nanmean(labels, axis=0)),
        "scale": pytest.approx(np.nanstd(labels, axis=0)),
    }
    assert [feature["column"] for feature in regression.features] == ["x"]


def test_flag_columns_are_multilabel_and_missing_labels_stay_missing(multilabel):
    np.testing.assert_array_equal(stored_labels(multilabel), FLAGS)
    frequencies = np.nanmean(training_labels(multilabel), axis=0)
    assert multilabel.manifest["task"]["frequencies"] == pytest.approx(frequencies)
    for number in multilabel.numbers("train"):  # labels:2 deals sets of labels
        assert len(np.unique(multilabel.read(number).labels == 1, axis=0)) == 2


@pytest.mark.parametrize(
    ("values", "kind", "note"),
    [
        (NUMBERS[:, 0].tolist(), "regression", "so the task is regression"),
        (
            [f"{number:.2f}".replace(".", ",") for number in NUMBERS[:, 0]],
            "regression",
            "fractions",
        ),
        ([n % 30 for n in range(ROWS)], "classification", "pass --task regression"),
        ([n % 8 / 2 for n in range(ROWS)], "classification", "pass --task regression"),
        (["a;b", "a", "b"] * 80, "classification", "pass --task multilabel"),
        ([n % 10 for n in range(ROWS)], "classification", None),
    ],
)
def test_the_labels_decide_the_task_and_a_doubt_is_said(values, kind, note, tmp_path):
    actual = pipelines.inspect(partition(write(tmp_path / "in.csv", y=values), clients=2).path)
    assert actual["task"] == kind
    assert [note in text for text in actual["notes"] if "task" in text] == [True] * bool(note)


def test_generated_clients_hold_ranges_of_a_regression_target(tmp_path):
    file = write(tmp_path / "in.csv", y=list(range(ROWS)))
    options = {"scheme": "labels:1", "clients": 10, "anchors": 0, "server_share": 0}
    dataset = partition(file, task="regression", **options)
    assert dataset.strata[:2] == ["0 to 23", "24 to 47"]
    for number, client in enumerate(dataset.clients):
        assert set(dataset.read(number).labels[:, 0] // 24) == {np.argmax(client["label_counts"])}


def test_another_clients_targets_do_not_move_a_clients_split(regression, tmp_path):
    changed = NUMBERS * np.where(np.arange(ROWS) % 2, 3, 1)[:, None]
    file = write(tmp_path / "in.csv", price=changed[:, 0].tolist(), slope=changed[:, 1].tolist())
    other = partition(file, label="price,slope", client_column="site")
    assert other.strata != regression.strata
    for share in SHARES:
        assert (other.read(0, share=share).rows == regression.read(0, share=share).rows).all()


def tag_lists():
    return [None if np.isnan(row[0]) else np.compress(row, TAGS).tolist() for row in FLAGS]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("in.csv", ["NA" if tags is None else "; ".join(tags) for tags in tag_lists()]),
        ("in.jsonl", tag_lists()),
        ("in.parquet", tag_lists()),
        ("vectors.parquet", [None if np.isnan(row[0]) else row.tolist() for row in FLAGS]),
    ],
)
def test_a_column_of_lists_gives_the_same_labels_in_training_and_later(name, cells, tmp_path):
    file = write(tmp_path / name, tags=cells)
    dataset = partition(file, label="tags", task="multilabel", client_column="site")
    assert dataset.classes == (TAGS if name.startswith("in") else ["tags.0", "tags.1", "tags.2"])
    np.testing.assert_array_equal(stored_labels(dataset), FLAGS)
    table, _ = read_unlabelled(file, dataset.manifest, labelled=True)
    np.testing.assert_array_equal(labels_of(table, []), FLAGS)


def test_lists_are_split_as_programs_and_people_write_them():
    cells = ['["a, b", "c"]', "['a', \"it's\"]", "['a' 'b']", "[1 0]", "{a,b}", "[]", "x", ""]
    split = [["a, b", "c"], ["a", "it's"], ["a", "b"], ["1", "0"], ["a", "b"], [], ["x"], None]
    assert split_cells(cells) == split
    assert split_cells(["a, b|c", "", "?"]) == [["a, b", "c"], [], None]


@pytest.mark.parametrize("y", [NUMBERS[:, :1], NUMBERS, FLAGS])
def test_an_npz_may_hold_float_targets(y, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.zeros((ROWS, 2, 2), np.uint8), y=y)
    actual = stored_labels(partition(tmp_path / "in.npz", clients=2))
    np.testing.assert_array_equal(actual, np.float32(y))


BAD = {
    "--label y": "line 6: 'high' in the column 'y' is not a finite number",
    "--label gap --task regression": "line 4: the row has no value in 'gap'",
    "--label a,b": "line 3: '2' in the column 'b' is neither 0 nor 1",
    "--label a,b --task classification": "a classifier predicts one",
    "--label a,c": "Unknown column",
    "--label a,site --client_column site": "both --label and --client_column",
    "--label same --task regression": "nothing to predict",
    "--task next_token": "needs one column in --text",
    "--task next_token --text site --scheme labels:2": "Choose another scheme",
}


@pytest.fixture
def faulty(tmp_path):
    y, gap, b = NUMBERS[:, 0].tolist(), NUMBERS[:, 0].tolist(), [0, 1] * 120
    y[4], y[9], gap[2], b[1] = "high", 9999999, "NA", 2
    return write(tmp_path / "in.csv", y=y, gap=gap, a=[1, 0] * 120, b=b, same=[1.5] * ROWS)


@pytest.mark.parametrize("flags", BAD)
def test_a_target_that_does_not_fit_its_task_is_refused(flags, faulty, refused):
    assert BAD[flags] in refused(f"partition in.csv --out new {flags}")


def test_a_bad_target_can_be_set_aside_and_a_wild_one_is_named(faulty):
    dataset = partition(faulty, max_rejects=1, client_column="site")
    assert [row["line"] for row in files.read_csv(dataset.path / "rejects.csv")] == ["6"]
    assert (
        stored_labels(dataset)[:5, 0].tolist() == np.float32(NUMBERS[[0, 1, 2, 3, 5], 0]).tolist()
    )
    assert any("line 11: 1e+07 in 'y' is far" in note for note in dataset.manifest["notes"])


def test_client_data_gives_float_targets_or_plain_text(regression, texts):
    for dataset, key, expected in (
        (regression, "y", regression.read(0).labels),
        (texts, "x", [text.encode() for text in texts.read(0).inputs["text"]]),
    ):
        clients = as_client_data(dataset.path)
        for rows in (
            clients.create_tf_dataset_for_client("a"),
            clients.serializable_dataset_fn("a"),
        ):
            assert rows.element_spec == clients.element_type_structure
            np.testing.assert_array_equal(next(iter(rows.batch(ROWS)))[key], expected)


def test_beams_transforms_carry_several_targets_and_lists(regression, tmp_path):
    source = regression.manifest["source"]["input"]
    tagged = [{"x": n % 7, "y": tags} for n, tags in enumerate(tag_lists())]
    with beam.Pipeline("FnApiRunner") as pipeline:
        write_copy = WriteDataset(tmp_path / "a", shards=1, label="price,slope", clients=1)
        _ = pipeline | ReadExamples(source, label="price,slope") | "a" >> write_copy
        write_tags = WriteDataset(tmp_path / "b", shards=1, task="multilabel", clients=1)
        _ = pipeline | beam.Create(tagged) | "b" >> write_tags
        prices = pipeline | ReadDataset(regression.path) | beam.Map(lambda pair: pair[1]["price"])
        assert_that(prices, equal_to(list(regression.read(0, 1).labels[:, 0])))
    for name, expected in (("a", NUMBERS), ("b", FLAGS)):
        actual = stored_labels(Dataset(tmp_path / name))
        np.testing.assert_array_equal(np.sort(actual, 0), np.sort(np.float32(expected), 0))


@pytest.mark.parametrize("name", ["regression", "multilabel", "texts"])
def test_inspect_shows_every_task(name, request, tmp_path, capsys):
    dataset = request.getfixturevalue(name)
    assert main(["inspect", str(dataset.path), "--picture", str(tmp_path / "a.svg")]) == 0
    assert f"Task: {dataset.manifest['task']['kind']}" in capsys.readouterr().out
    assert main(["inspect", str(dataset.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["task"] == dataset.manifest["task"]["kind"]


def test_a_dataset_without_a_task_is_classification_also_when_it_is_partitioned_again(tmp_path):
    file = write(tmp_path / "in.csv", y=[n % 30 + 0.5 for n in range(ROWS)])
    path = partition(file, task="classification", clients=2).path
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["task"], manifest["options"]["task"]
    (path / "manifest.json").write_text(json.dumps({**manifest, "version": 1}))
    again = Repeat("again", range(1), Dataset(path), {"seed": 1}, tmp_path).dataset
    assert again.manifest["task"] == {"kind": "classification", "names": manifest["classes"]}
