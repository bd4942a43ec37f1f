"""Sites that don't train, the figures that all sites give together, and withdrawals."""

import contextlib
import errno
from unittest import mock

import numpy as np
import pytest
from pytest import approx
from sklearn import metrics

import pipelines
from pipelines.cli.main import main
from pipelines.data.dataset import Dataset
from pipelines.evaluation import summary
from pipelines.sites.message_log import MessageLog
from support import files
from support.sites import Federation
from tfx_artifacts.export.saved_model import Export

OPTIONS = {"method": "fedavg", "model": "linear", "rounds": 3, "pretrain_steps": 0}


def rows_of(site):
    return [row[1:] for row in files.clinic_rows(700 if site != "c" else 150, ord(site))]


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    """a and b have trained, c was held out, and d was not asked."""
    folder = tmp_path_factory.mktemp("held")
    with Federation(folder, {site: rows_of(site) for site in "abcd"}, label="outcome") as sites:
        options = OPTIONS | {"sites": "a,b", "unseen_sites": "c"}
        with mock.patch.object(summary, "_MAX_DETAILED_CLIENTS", 1000):
            sites.summary = pipelines.train(sites.kit, folder / "run", **options)
        sites.asked = {site for site, _ in sites.requests}
        sites.model = pipelines.export(folder / "run", folder / "model")
        yield sites


def predicted(held, model, sites, share=None):
    """Returns whether each row of those sites is ill, and its probability of that by `predict`."""
    truth, chances = [], []
    for site in sites:
        file, out = held.folder / f"{site}.csv", held.folder / "answers.csv"
        answers = files.read_csv(pipelines.predict(model, file, out, probabilities=True))
        outcomes = [row["outcome"] for row in files.read_csv(file)]
        own = Dataset(held.folder / site / "data" / "0")
        for row in own.read(0, share=share).rows if share else range(len(answers)):
            truth.append(outcomes[row] == "ill")
            chances.append(float(answers[row]["probability_ill"]))
    return np.array(truth), np.array(chances)


def assert_pooled(scores, truth, chances):
    assert (scores["examples"], scores["positive_class"]) == (len(truth), "ill")
    assert scores["auc"] == approx(metrics.roc_auc_score(truth, chances), abs=0.005)
    precision = metrics.average_precision_score(truth, chances)
    assert scores["average_precision"] == approx(precision, abs=0.005)


def test_an_unseen_site_is_scored_on_all_its_rows_and_gives_the_model_nothing(held, tmp_path):
    truth, chances = predicted(held, held.model, "c")
    assert held.summary["protocol"] == "unseen_clients" and held.asked == {*"abc"}
    (id, scores), *others = held.summary["clients"].items()
    assert (id, scores["examples"], others) == ("c", 150, [])
    assert scores["auc"] == approx(metrics.roc_auc_score(truth, chances), abs=1e-4)
    without = pipelines.train(held.kit, tmp_path / "run", sites="a,b", **OPTIONS)
    assert without["weights_sha256"] == held.summary["weights_sha256"]
    assert pipelines.lineage(held.folder / "run")["sites"] == ["a", "b"]


def test_the_pooled_areas_and_the_operating_point_are_those_of_the_pooled_rows(held, tmp_path):
    assert_pooled(
        held.summary["protocols"]["global_test"], *predicted(held, held.model, "ab", "test")
    )
    model = pipelines.export(held.folder / "run", tmp_path, calibrate=True, threshold="recall=0.8")
    chosen = Export(model).manifest["calibration"]
    truth, chances = predicted(held, model, "ab", "validation")
    assert chosen["validation_rows"] == len(truth)
    assert np.mean(chances[truth] >= chosen["threshold"]) == approx(0.8, abs=0.06)
    losses = [
        metrics.log_loss(truth, 1 / (1 + (1 / chances - 1) ** power)) for power in (0.85, 1, 1.18)
    ]
    assert np.argmin(losses) == 1
    assert "ROC on clients that never" in pipelines.report(held.folder / "run").read_text()


def test_an_export_is_scored_on_test_rows_where_it_trained_and_elsewhere_on_all(
    held, capsys, monkeypatch
):
    monkeypatch.setattr(summary, "_MAX_DETAILED_CLIENTS", 1000)
    result = pipelines.evaluate(held.model, held.kit, sites="a,c,d")
    rows = {id: (scores["rows"], scores["examples"]) for id, scores in result["clients"].items()}
    tested = len(predicted(held, held.model, "a", "test")[0])
    assert rows == {"a": ("test", tested), "c": ("all", 150), "d": ("all", 700)}
    assert_pooled(
        result["protocols"]["unseen_clients"]["pooled"], *predicted(held, held.model, "cd")
    )

    assert main(["evaluate", str(held.model), str(held.folder / "c")]) == 0  # at the site itself
    assert f"accuracy {result['clients']['c']['accuracy']:.1%}" in capsys.readouterr().out


def test_a_simulated_model_is_scored_at_a_site_and_on_its_dataset(held, routed_model, clinics):
    at_site = pipelines.evaluate(routed_model, held.kit, sites="c")["clients"]["c"]
    assert at_site["auc"] == approx(
        metrics.roc_auc_score(*predicted(held, routed_model, "c")), abs=1e-4
    )
    scored = pipelines.evaluate(routed_model, clinics)
    own = pipelines.inspect(clinics.parent / "routed")["summary"]["protocols"]
    for protocol, scores in scored["protocols"].items():
        assert scores["accuracy_by_client"] == approx(own[protocol]["accuracy_by_client"])


@contextlib.contextmanager
def restarted(held, site, rows=None, **flags):
    files.write_csv(held.folder / f"{site}.csv", rows or rows_of(site))
    held.start(site, **flags)
    try:
        yield
    finally:
        files.write_csv(held.folder / f"{site}.csv", rows_of(site))
        held.start(site)


def test_scores_that_would_flatter_are_refused_or_say_so(held, tmp_path):
    with pytest.raises(pipelines.InputError, match="rows of a, so that is no unseen site"):
        pipelines.train(held.kit, tmp_path, init=held.folder / "run", unseen_sites="a", **OPTIONS)
    header, *rows = rows_of("c")
    others = [[*row[:-1], f"rare{number // 4}"] for number, row in enumerate(rows[:40])]
    with restarted(held, "a", seed=5), restarted(held, "c", [header, *others, *rows[40:]]):
        result = pipelines.evaluate(held.model, held.kit, sites="a,b,c")
        at_site = pipelines.evaluate(held.model, held.folder / "c")["clients"]["c"]
    (note,), (left_out,) = result["notes"], result["left_out"]
    assert "trained on the test rows of a" in note and "c has 40 rows of classes" in left_out
    assert at_site["accuracy"] * 150 == approx(result["clients"]["c"]["accuracy"] * 110)
    with (
        restarted(held, "c", rename_labels="ill=pos,well=neg"),
        pytest.raises(pipelines.InputError, match="--rename_labels"),
    ):
        pipelines.evaluate(held.model, held.kit, sites="c")


def test_sites_that_hide_their_scores_give_none_to_an_export(held):
    """With a free choice of sites, two sums could be subtracted."""
    hiding = {"require_secure_sum": True}
    with restarted(held, "c", **hiding), restarted(held, "d", **hiding):
        result = pipelines.evaluate(held.model, held.kit, sites="c,d")
    scores = result["protocols"]["unseen_clients"]
    assert scores["coverage"]["left_out"] == ["c", "d"] and scores["pooled"]["accuracy"] is None


def test_compare_leaves_each_site_out_in_turn(held, tmp_path):
    options = {"model": "linear", "rounds": 1, "pretrain_steps": 0, "sites": "c,d"}
    result = pipelines.compare(held.kit, tmp_path, methods="fedavg", vary="client", **options)
    runs = [tmp_path / repeat["runs"][0] for repeat in result["variants"]["fedavg"]["repeats"]]
    assert result["repeats"] == ["without c", "without d"]
    assert [pipelines.lineage(run)["sites"] for run in runs] == [["d"], ["c"]]


def test_a_withdrawal_follows_a_model_through_init_and_a_keras_file(held, clinics, tmp_path):
    still = OPTIONS | {"rounds": 0, "model": None}
    file = pipelines.export(held.folder / "run", tmp_path / "first.keras")
    pipelines.train(held.kit, tmp_path / "second", init=held.folder / "run", sites="d", **still)
    model = pipelines.export(tmp_path / "second", tmp_path / "model")
    assert pipelines.lineage(model)["sites"] == ["a", "b", "d"]
    try:
        affected = {entry["path"] for entry in pipelines.revoke(held.kit, "b")["affected"]}
        assert affected >= {str(path) for path in (held.model, file, tmp_path / "second", model)}
        for data, options in [
            (held.kit, {"out": tmp_path / "third", "init": file}),
            (clinics, {"out": tmp_path / "third", "init": tmp_path / "second"}),
            (held.kit, {"out": tmp_path / "second", "resume": True}),
        ]:
            with pytest.raises(pipelines.InputError, match="rows of b, now revoked"):
                pipelines.train(data, **options, **still)
        insisting = {"init": tmp_path / "second", "allow_withdrawn": True}
        pipelines.train(held.kit, tmp_path / "third", sites="d", **insisting, **still)
        assert pipelines.lineage(tmp_path / "third")["withdrawn"] == ["b"]
    finally:
        (held.kit / "revoked.txt").unlink()


@pytest.mark.parametrize("kind", ["describe", "measure", "pass"])
def test_a_full_disk_stops_a_run_unless_min_sites_lets_it_go_on(held, tmp_path, kind, monkeypatch):
    add, options = MessageLog.add, OPTIONS | {"rounds": 0, "sites": "c,d"}

    def add_unless_full(log, *entry):
        if log is held.agents["c"].log and entry[0] == kind:
            raise OSError(errno.ENOSPC, "No space left on device")
        add(log, *entry)

    monkeypatch.setattr(MessageLog, "add", add_unless_full)
    with pytest.raises(pipelines.InputError, match=r"c can't take part: its disk is full.*sites 1"):
        pipelines.train(held.kit, tmp_path / "stopped", **options)
    result = pipelines.train(held.kit, tmp_path / "run", min_sites=1, **options)
    assert result["sites"]["missing"] == ["c"] and "disk is full" in " ".join(result["left_out"])
