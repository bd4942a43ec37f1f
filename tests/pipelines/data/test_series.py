import datetime

import numpy as np
import pytest

import pipelines
from pipelines.data.dataset import Dataset
from pipelines.data.readers.source import CLIENT
from pipelines.data.unlabelled import read_unlabelled
from support import files, task_inputs
from support.sites import Federation

OPTIONS = {**task_inputs.READING["forecast"], "server_share": 0}
FLAGS = " ".join(f"--{name} {value}" for name, value in OPTIONS.items())


def counting_rows(day_of=int):
    """A value is 1,000 times its client plus its day. Day 40 is absent, and day 60 is empty."""
    cells = ((c, day) for c in range(12) for day in range(120) if day != 40)
    rows = [[c, day_of(day), "" if day == 60 else 1000 * c + day, day] for c, day in cells]
    np.random.default_rng(0).shuffle(rows)
    return [["client", "day", "load", "weather"], *rows]


@pytest.mark.parametrize(
    "day_of", [int, lambda day: f"{datetime.date(2020, 1, 1) + datetime.timedelta(day):%d.%m.%Y}"]
)
def test_windows_span_no_gap_see_no_future_and_are_tested_after_all_training(day_of, tmp_path):
    file = files.write_csv(tmp_path / "in.csv", counting_rows(day_of))
    dataset = Dataset(pipelines.partition(file, tmp_path / "data", **OPTIONS))
    assert (dataset.features[0]["season"], len(dataset.clients)) == (7, 12)

    def days(numbers, share):
        inputs, targets, *_ = dataset.read(*numbers, share=share)
        windows = np.c_[inputs["load"], targets]
        assert (np.diff(windows) == 1).all()
        assert (inputs["weather"] == inputs["load"][:, -1] % 1000).all()
        return targets % 1000

    training = dataset.numbers("anchor", "train")
    trained = days(training, "main")
    assert len(np.unique(trained[:, 0])) == trained.max() - 2 - 7 + 1 - 2 * 10
    assert trained.max() < days(training, "test").min()
    assert trained.max() < days(dataset.numbers("unseen"), "main").min()
    validated = days(dataset.numbers("validation"), "main")
    assert trained.max() < validated.min() < validated.max() < days(training, "test").min()


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda rows: [*rows, rows[1]], "", "line 602: an earlier row of its series has the same"),
        (lambda rows: rows[:12], "", "too short"),
        (lambda rows: rows, "--season 9", "--history must hold a season"),
    ],
)
def test_bad_series_are_refused(change, flags, message, refused, tmp_path):
    files.write_csv(tmp_path / "in.csv", change(task_inputs.forecast()))
    assert message in refused(f"partition in.csv --out data {FLAGS} {flags}")


def test_overlapping_windows_are_no_people_to_protect(refused, tmp_path):
    file = files.write_csv(tmp_path / "in.csv", task_inputs.forecast())
    pipelines.partition(file, tmp_path / "data", **OPTIONS)
    assert "windows overlap" in refused(
        "train data --out run --method fedavg --epsilon 4 --privacy_unit person"
    )


def test_a_site_asks_whose_its_series_are(tmp_path):
    sites = Federation(tmp_path, {"a": task_inputs.forecast()}, **task_inputs.READING["forecast"])
    with pytest.raises(pipelines.InputError, match="Whose is each series"), sites:
        pass


def test_a_code_for_missing_values_is_a_gap_in_a_history_too(tmp_path):
    rows = task_inputs.forecast()
    rows[-2][2] = -999
    file = files.write_csv(tmp_path / "in.csv", rows)
    data = pipelines.partition(file, tmp_path / "data", missing_values="load=-999", **OPTIONS)
    windows, _ = read_unlabelled(file, Dataset(data).manifest)
    assert windows[CLIENT].to_pylist() == ["0-0", "0-1", "0-2"]
