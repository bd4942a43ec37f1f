import json
import shlex

import keras
import numpy as np
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import Evaluator
from pipelines.experiments.compare import default_variants
from pipelines.experiments.variants import read_variants, what_differs, with_one_model, with_tuning
from pipelines.options import option_files
from pipelines.runs.run import Run
from pipelines.training import stage as stages
from pipelines.training.config import RunConfig
from support import files

QUICK = {"model": "mlp-4", "rounds": 3, "pretrain_steps": 0}


def test_variants_take_the_shared_options_that_they_have_and_do_not_set():
    methods = ["fedavg", "fedavg", "wide:ddome+adapt+top-k=3"]
    tables = {"mine": {"method": "ddome", "batch_size": 4}}
    found = read_variants(methods, tables, {"top_k": 1}, ["batch_size=8,16,8", "momentum=0,0.5"])
    assert {variant.name: (variant.options, len(variant.grid)) for variant in found} == {
        "fedavg": ({"method": "fedavg"}, 4),
        "fedavg (2)": ({"method": "fedavg"}, 4),
        "wide": ({"method": "ddome", "adapt": True, "top_k": "3"}, 4),
        "mine": ({"method": "ddome", "top_k": 1, "batch_size": 4}, 2),
    }


def test_a_variant_may_list_its_own_settings_if_the_others_have_a_choice_too():
    listed = {"method": "fedprox", "grid": [{"mu": 1}, {"mu": 2, "batch-size": 4}]}
    plain, tuned = read_variants(["fedavg"], {"tuned": listed}, {}, ["batch_size=8,16"])
    assert plain.grid == [{"batch_size": "8"}, {"batch_size": "16"}]
    assert (tuned.options, tuned.grid) == (
        {"method": "fedprox"},
        [{"mu": 1}, {"mu": 2, "batch_size": 4}],
    )
    with pytest.raises(pipelines.InputError, match="fedavg has nothing to choose"):
        read_variants(["fedavg"], {"tuned": listed}, {}, ())
    wrong = {
        "must list settings": {"mu": 1},
        "can't be tuned": [{"seed": 1}],
        "a number": [{"mu": "x"}],
    }
    for message, grid in wrong.items():
        with pytest.raises(pipelines.InputError, match=message):
            read_variants([], {"tuned": {**listed, "grid": grid}}, {}, ())


def test_a_run_is_trained_again_after_its_model_file_has_changed(tmp_path):
    x = np.linspace(-1, 1, 100)
    file = files.write_csv(tmp_path / "in.csv", [["x", "y"], *zip(x, x > 0, strict=True)])
    data, path = pipelines.partition(file, tmp_path / "data", scheme="iid"), tmp_path / "m.keras"
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(2)])

    def accuracy(slope):
        model.set_weights([np.array([[-slope, slope]]), np.zeros(2)])
        model.save(path)
        options = {"methods": "fedavg", "model": path, "rounds": 0, "pretrain_steps": 0, "seeds": 1}
        comparison = pipelines.compare(data, tmp_path / "out", **options)
        return comparison["protocols"]["global_test"]["methods"][0]["mean"]

    assert accuracy(1) > 0.8 and accuracy(-1) < 0.2


@pytest.mark.parametrize(
    ("options", "file"),
    [
        ({"public_data": "rows.csv"}, "rows.csv"),
        ({"prototypes": ["small=mlp:1:0.5", "large=big.keras:2"]}, "big.keras"),
        ({"encoder": "./weights+frozen"}, "weights/config.json"),
        ({"model": "my_package.nets:build"}, "my_package/nets.py"),
        ({"loss": "my_losses:huber"}, "my_losses.py"),
    ],
)
def test_the_content_of_every_file_that_an_option_names_counts(
    options, file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("before")
    before = option_files.checksums(options)
    (tmp_path / file).write_text("after")
    assert len(before) == 1 and option_files.checksums(options) != before


def test_a_comparison_survives_a_failure_and_is_not_trained_again(
    clinics, tmp_path, capsys, monkeypatch
):
    methods = "fedavg,wild:fedavg+learning_rate=1e30,centralized"
    (tmp_path / "more.toml").write_text('[variants."=A1"]\nmethod = "fedavg"\n')
    line = f"compare {clinics} --out {tmp_path}/out --methods {methods} --seeds 2"
    words = [*line.split(), "--config", f"{tmp_path}/more.toml"]
    words += [f"--{name}={value}" for name, value in QUICK.items()]
    assert main(words) == 1
    printed, out = capsys.readouterr().out, tmp_path / "out"
    assert "What to ship for new clients: " in printed and "wild failed" in printed
    assert "(reference)" in printed and "All have the same model" in printed
    found = json.loads((out / "comparison.json").read_text())
    assert found["recommended"] == "fedavg"
    assert list(found["protocols"]) == ["unseen_clients", "own_test", "global_test"]

    runs = {
        name: [out / repeat["runs"][0] for repeat in variant["repeats"]]
        for name, variant in found["variants"].items()
    }
    starts = {name: [(run / "start.npz").read_bytes() for run in runs[name]] for name in runs}
    assert starts["fedavg"] == starts["centralized"] and len(set(starts["fedavg"])) == 2
    rows = {row["name"]: row for row in files.read_csv(out / "comparison.csv")[:3]}
    summaries = [pipelines.inspect(run)["summary"] for run in runs["fedavg"]]
    assert float(rows["'=A1"]["mean"]) == pytest.approx(np.mean([s["accuracy"] for s in summaries]))
    assert float(rows["centralized"]["bytes_up"]) == 0 < float(rows["fedavg"]["bytes_up"])
    assert "| fedavg |" in (out / "comparison.md").read_text()
    assert "fedavg & " in (out / "comparison.tex").read_text()
    assert "Bands span the runs" in pipelines.report(out).read_text()
    splits = [Run(run).dataset().manifest["options"]["seed"] for run in runs["fedavg"]]
    assert splits == [0, 1] and Run(runs["fedavg"][0]).dataset().path.samefile(clinics)
    by_client = files.read_csv(out / "clients.csv")
    assert all(
        float(r["low"]) <= float(r["value"]) <= float(r["high"]) for r in by_client if r["low"]
    )
    assert main(shlex.split(found["verdict"]["export"])[1:]) == 0

    monkeypatch.setattr(stages, "trained", None)
    again = pipelines.compare(clinics, out, methods="fedavg,centralized", seeds=2, **QUICK)
    assert not again["failures"]


def test_methods_get_one_model_and_the_same_tuning_and_the_rest_is_listed(clinics):
    dataset = Dataset(clinics)
    variants = read_variants(["fedavg", "standalone", "big:standalone+model=mlp-9"], {}, {}, ())
    shared, alone, big = with_one_model(variants, dataset)
    assert (shared.options["model"], alone.options["architectures"]) == ("mlp", ["mlp"])
    assert big.options["architectures"] == ["mlp-9"]
    tuned = with_tuning(shared, dataset, stop_early=True, rates=3)
    assert tuned.options["patience"]
    assert [settings["learning_rate"] for settings in tuned.grid] == [0.0125, 0.05, 0.2]
    stored = {
        variant.name: RunConfig.of(dataset, variant.options).flat() for variant in (shared, alone)
    }
    assert what_differs(stored, set()).keys() == {"rounds", "local_epochs"}

    found, refused = default_variants(dataset, "trained_clients", {"update_clip": 1})
    assert {"fedavg+model=linear", "fedavg+adapt", "finetune"} <= found.keys()
    assert "its clients send nothing" in refused["standalone"]


def test_a_sweep_reads_no_test_row_and_compare_takes_its_choice(clinics, tmp_path, monkeypatch):
    over = {"learning_rate": [0, 0.5], "local_epochs": [2]}
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "score", None)
        found = pipelines.sweep(clinics, tmp_path / "sweep", method="fedavg", over=over, **QUICK)
    still, moved = found["trials"]
    assert found["best"] == moved and moved["validation"] > still["validation"]
    assert [row["learning_rate"] for row in files.read_csv(tmp_path / "sweep/sweep.csv")] == [
        "0",
        "0.5",
    ]

    (tmp_path / "sweep/manifest.json").write_text('{"format": "fedweave.comparison", "version": 1}')
    both = pipelines.compare(
        clinics, tmp_path / "sweep", methods="fedavg", seeds=1, over=over, **QUICK
    )
    (repeat,) = both["variants"]["fedavg"]["repeats"]
    assert (repeat["chosen"], repeat["runs"]) == (moved["settings"], [moved["run"]])


def test_repeats_can_leave_each_client_out_or_partition_anew(tmp_path, monkeypatch):
    header, *rows = files.clinic_rows()
    monkeypatch.chdir(tmp_path)
    file = files.write_csv(
        tmp_path / "in.csv", [header, *(row for row in rows if row[0] in ("f", "g"))]
    )
    data = pipelines.partition("in.csv", tmp_path / "data", label="outcome", client_column="clinic")
    monkeypatch.chdir("/")
    settings = {"methods": "fedavg", **QUICK}
    found = pipelines.compare(data, tmp_path / "out", vary="client", **settings)
    runs = [
        tmp_path / "out" / repeat["runs"][0] for repeat in found["variants"]["fedavg"]["repeats"]
    ]
    scored = [pipelines.inspect(run)["summary"]["accuracy_by_client"] for run in runs]
    assert [[*clients] for clients in scored] == [["f"], ["g"]]
    (row,) = found["protocols"]["unseen_clients"]["methods"]
    assert row["values"] == [scored[0]["f"], scored[1]["g"]]

    found = pipelines.compare(data, tmp_path / "out", vary="partition", seeds=1, seed=7, **settings)
    dealt = Run(tmp_path / "out" / found["variants"]["fedavg"]["repeats"][0]["runs"][0]).dataset()
    assert dealt.manifest["options"] == Dataset(data).manifest["options"] | {
        "seed": 7,
        "task": "classification",
    }
    file.write_text(file.read_text() + "f,1,1,east,ill\n")
    with pytest.raises(pipelines.InputError, match="has changed since"):
        pipelines.compare(data, tmp_path / "out", vary="partition", **settings)


def test_the_ceiling_trains_on_all_rows_of_a_few_silos_that_keep_some_to_validate(
    clinics_file, tmp_path
):
    columns = {"label": "outcome", "client_column": "clinic"}
    held_out = {"unseen_clients": 0, "validation_clients": 0}
    data = pipelines.partition(clinics_file, tmp_path / "data", **columns, **held_out)
    pipelines.train(data, tmp_path / "run", method="centralized", clients_per_round=12, **QUICK)
    shares = [client["shares"] for client in Dataset(data).clients]
    last = files.read_csv(tmp_path / "run" / "metrics.csv")[-1]
    assert all(share["validation"] for share in shares)
    assert int(last["examples"]) == sum(share["main"] for share in shares)


def test_the_default_study_tunes_its_candidates_and_needs_no_input_file(tmp_path, random):
    x = random.normal(size=300)
    rows = zip(np.arange(300) % 3, x, 3 * x + 0.1 * random.normal(size=300), strict=True)
    file = files.write_csv(tmp_path / "in.csv", [["site", "x", "y"], *rows])
    data = pipelines.partition(file, tmp_path / "data", label="y", client_column="site")
    file.unlink()
    quick = {"model": "linear", "rounds": 1, "pretrain_steps": 0, "seeds": 1, "seed": 1}
    found = pipelines.compare(data, tmp_path / "out", budget=2, **quick)
    assert [*found["variants"]] == ["fedavg+model=linear", "standalone+model=linear", "finetune"]
    assert (found["vary"], found["differs"], found["failures"]) == ("training", {}, {})
    chosen = [variant["repeats"][0]["chosen"] for variant in found["variants"].values()]
    assert chosen == [{"learning_rate": 0.05}] * 3  # in one round, the higher rate gets further
    assert found["recommended"] == "finetune"  # it trains five epochs more
