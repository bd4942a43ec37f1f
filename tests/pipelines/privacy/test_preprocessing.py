import numpy as np
import pytest
from scipy import stats

import pipelines
from pipelines.data.dataset import Dataset, Examples
from pipelines.privacy import preprocessing, scales
from pipelines.privacy.statistics import CLASS, SimulatedHolders, noisy_answer, sample_of
from pipelines.privacy.view import PublicDatasetView
from pipelines.training.config import RunConfig
from support import files
from tff_algos.core import noise


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch, random):
    monkeypatch.setattr(noise, "words", lambda count: random.integers(0, 2**64, count, np.uint64))


@pytest.fixture
def deviations(monkeypatch):
    """Replaces the noise by zeros, and lists the deviations that were asked for."""
    asked = []
    monkeypatch.setattr(
        noise, "gaussian", lambda size, shape=(): asked.append(size) or np.zeros(shape)
    )
    return asked


def samples_without_and_with_an_extreme_person():
    people = np.r_[np.arange(40), np.full(500, 40)]
    inputs = {
        "a": np.r_[np.arange(40), np.linspace(-1e30, 1e30, 500)].astype(np.float32),
        "b": np.r_[np.ones(40), np.tile([np.nan, np.inf], 250)].astype(np.float32),
        "ward": np.array(["East"] * 40 + ["secret"] * 500, object),
    }
    labels = (np.arange(540) % 3).astype(np.int32)
    for end in (40, 540):
        cut = {name: cells[:end] for name, cells in inputs.items()}
        yield sample_of(
            Examples(cut, labels[:end], np.arange(end), people[:end]),
            people[:end],
            [{"type": "number", "input": next(iter(cut))}],
        )


@pytest.mark.parametrize(
    "question",
    [
        {"kind": "size"},
        {"kind": "histograms", "columns": ["a", "b"], "grids": np.arange(-5.0, 50)},
        {"kind": "histograms", "columns": [CLASS, CLASS, "a"], "grids": np.arange(9).reshape(3, 3)},
    ],
)
def test_the_noise_covers_one_extreme_person_with_many_rows(question, deviations):
    samples = samples_without_and_with_an_extreme_person()
    before, after = (noisy_answer({**question, "noise": 7.0}, sample) for sample in samples)
    assert deviations == pytest.approx([7 * np.linalg.norm(np.subtract(after, before))] * 2)


def test_a_name_of_one_person_passes_no_more_often_than_delta_allows(monkeypatch):
    _, sample = samples_without_and_with_an_extreme_person()
    question = {"kind": "names", "columns": ["ward"] * 4, "noise": 2.0, "delta": 1e-6}
    assert noisy_answer(question, sample) == [["east"]] * 4
    luck = stats.norm.isf(1e-6 / 4)
    for factor, passes in ((0.999, False), (1.001, True)):
        monkeypatch.setattr(
            noise, "gaussian", lambda size, n, f=factor: np.full(n, f * luck * size)
        )
        assert ("secret" in noisy_answer(question, sample)[0]) == passes


def fitted_scales(columns, deviation):
    sample = dict(enumerate(columns))

    def count(grids, calls):
        size = deviation * np.sqrt(calls / len(columns))
        question = {"kind": "histograms", "columns": [*sample], "grids": grids, "noise": size}
        return noisy_answer(question, sample)

    return scales.fit_scales(count, len(columns[0]), deviation)


def test_scales_are_found_without_a_known_range(random):
    moments = [(0, 1), (37, 0.5), (19000, 300), (-3e-4, 1e-4), (4e7, 1e7)]
    columns = [random.normal(*pair, 4000) for pair in moments] + [random.random(4000) < 0.3]
    columns = np.array(columns)
    columns[1, :1200] = np.nan
    means, sizes = np.nanmean(columns, axis=1), np.nanstd(columns, axis=1)
    columns[0, :10] = 1e9
    found = fitted_scales(columns, 20)
    assert np.all(abs(found.mean - means) < 0.2 * sizes)
    np.testing.assert_allclose(found.scale, sizes, rtol=0.25)
    assert found.has_missing.tolist() == [False, True, False, False, False, False]


def test_a_flag_that_the_noise_hides_is_not_blown_up_and_a_drowned_column_is_left(random):
    flags = np.array([random.random(1000) < share for share in (0.02, 0.98)], float)
    found = fitted_scales(flags, 30)
    assert abs((flags.T - found.mean) / found.scale).max() < 3
    drowned = fitted_scales(random.normal(50, 5, (1, 20)), 100)
    assert [part.item() for part in drowned] == [0, 1, False, True]


def test_a_narrow_column_among_many_alike_gets_their_scale(random):
    columns = random.normal(0, [[0.2]] + [[1.0]] * 59, (60, 500))
    assert fitted_scales(columns, 5).scale[0] == pytest.approx(1, abs=0.2)
    assert fitted_scales(columns[:10], 5).scale[0] == pytest.approx(0.2, abs=0.04)


def learnt(dataset, asked=None, **options):
    config = RunConfig.of(dataset, {"method": "fedavg", **options})
    holders = SimulatedHolders(dataset, config.flat())
    for name in ("ask", "add_up") if asked is not None else ():
        put = getattr(holders, name)
        setattr(holders, name, lambda question, put=put: asked.append(question) or put(question))
    return preprocessing.learn(dataset, config.train, config.flat(), holders)


def partitioned(folder, rows, **options):
    file = files.write_csv(folder / "rows.csv", rows)
    return Dataset(pipelines.partition(file, folder / "data", **options))


@pytest.mark.parametrize("unit", ["person", "client"])
def test_every_question_is_paid_for_and_the_answers_are_useful(unit, tmp_path, random):
    rows = [["clinic", "age", "ward", "stay"]]
    for row in range(2400):
        clinic = row % (2 if unit == "person" else 400)
        age, stay = random.normal(60, 10), random.normal(200, 30)
        rows.append([f"c{clinic}", f"{age:.1f}", ["east", "west"][row % 7 % 2], f"{stay:.2f}"])
    dataset, asked = partitioned(tmp_path, rows, label="stay", client_column="clinic"), []
    known = learnt(dataset, asked, epsilon=12, privacy_unit=unit)
    assert known.account.statistics == {
        "noise": pytest.approx(sum(question["noise"] ** -2 for question in asked) ** -0.5),
        "delta": sum(question.get("delta", 0) for question in asked),
    }
    age, ward = known.features
    assert (age["mean"], age["scale"]) == pytest.approx((60, 10), abs=4)
    assert known.task["mean"] + known.task["scale"] == pytest.approx([200, 30], abs=12)
    assert {"east", "west"} <= {*ward["vocabulary"]} and age["low"] is None


def test_a_class_of_one_person_is_left_out_with_its_rows(tmp_path):
    rows = [["clinic", "patient", "x", "dx"]]
    rows += [[f"c{n % 2}", f"p{n}", str(n % 9), "ac"[n % 4 // 2]] for n in range(60)]
    rows += [["c0", "p60", "1", "b"]] * 12
    options = {"label": "dx", "client_column": "clinic", "group_column": "patient"}
    dataset = partitioned(tmp_path, rows, server_share=0, **options)
    view = PublicDatasetView(dataset, learnt(dataset, epsilon=1, privacy_unit="person"))
    assert (dataset.classes, view.classes) == (["a", "b", "c"], ["a", "c"])
    for share, size in view.clients[0]["shares"].items():
        before, after = (source.read(0, share=share).labels for source in (dataset, view))
        assert (before[before != 1] // 2).tolist() == after.tolist() and len(after) == size


def test_a_person_at_two_clients_is_refused(tmp_path):
    rows = [["clinic", "patient", "x", "dx"]]
    rows += [[f"c{n // 40}", f"p{n % 40}", str(n % 9), "ab"[n % 2]] for n in range(80)]
    options = {"label": "dx", "client_column": "clinic", "group_column": "patient"}
    dataset = partitioned(tmp_path, rows, **options)
    with pytest.raises(pipelines.InputError, match="rows at several clients"):
        learnt(dataset, epsilon=1, privacy_unit="person")


def test_public_rows_fit_the_preprocessing_at_no_cost(clinics_file, tmp_path):
    public = files.write_csv(tmp_path / "public.csv", files.clinic_rows(100, seed=1))
    options = {"label": "outcome", "drop": "clinic", "server_data": public}
    dataset = Dataset(pipelines.partition(clinics_file, tmp_path / "data", **options))
    known, server = learnt(dataset, epsilon=1), dataset.read(*dataset.pools["pretrain"]["parts"])
    assert known.account.statistics is None and known.uses_server_rows
    age = known.features[0]
    assert age["mean"] == pytest.approx(server.inputs[age["input"]].mean(), rel=1e-5)
    counts = PublicDatasetView(dataset, known).label_counts()
    assert counts.tolist() == np.bincount(server.labels).tolist()
