import json
import sys

import numpy as np
import pytest

from pipelines.cli.main import main
from pipelines.cli.parser import parse
from support import processes

BAD = {
    "partition nowhere.csv --out new": "does not exist",
    "partition empty.csv --out new": "is empty",
    "partition header.csv --out new": "has no rows",
    "partition one.csv --out new": "only one class",
    "partition objects.npz --out new": "never unpickled",
    "partition words.npz --out new": "Save numbers",
    "partition {csv} --out new": "with --label",
    "partition {csv} --out new --label outcom": "Did you mean 'outcome'",
    "partition {csv} --out new --label outcome --client_column site": "Unknown column",
    "partition {csv} --out new --label outcome --client_column clinic --unseen_ids 07": "Did you mean '007'",
    "partition {csv} --out new --label outcome --client_column clinic --clients 3": "don't go together",
    "partition {csv} --out new/deep --label outcome --clients 9999": "more clients",
    "partition {csv} --out new --label outcome --scheme labels:4": "more classes",
    "partition {csv} --out new --label outcome --scheme dirichlet:0": "Unknown scheme",
    "partition {csv} --out new --label outcome --domains 5": "square images",
    "partition {csv} --out new --label outcome -- --wrokers=2": "Beam has no option",
    "partition {csv} --out new --label outcome -- --runner=Walker": "no runner",
    "partition {csv} --out taken --label outcome": "holds something else",
    "partition {csv} --out {data} --label outcome": "already holds a fedweave dataset",
    "partition {csv} --out one.csv/new --label outcome": "Can't create",
    "partition {csv}": "--out",
    "inspect taken": "no dataset, run or export",
    "trian {data}": "Did you mean 'train'",
    "train taken --out new --method fedavg": "not a fedweave dataset",
    "train {data} --out new --top_k 3 --experts 2": "can't be above experts",
    "sweep {data} --out new --over top_k=1,2": "Choose a method",
    "train {data} --out new --method ddom": "Did you mean 'ddome'",
    "train {data} --out new --method ddome --set top_k=4": "K = 4",
    "train {data} --out new --method ddome --rouds 3": "Did you mean '--rounds'",
    "train {data} --out new --method fedavg --set top_k=1": "Unknown option 'top_k'",
    "train {data} --out new --method fedavg --rounds many": "whole number",
    "train {data} --out new --method fedavg --learning_rate nan": "at least 0",
    "train {data} --out new --method fedavg --model cnn": "needs images",
    "train {data} --out new --method fedavg --config one.csv": "Can't read",
    "train {data} --out taken --method fedavg --resume": "holds something else",
    "train {data} --out {run} --method ddome": "Pass --resume",
    "train {data} --out {run} --resume --seed 3": "seed is 0 there and 3 here",
    "train {data} --out {run} --resume --method fedavg": "method is ddome there",
    "train {data} --out {run} --resume --rounds 2": "12 rounds already",
    "train {digits} --out {run} --resume": "other data",
    "train {digits} --out new --method fedavg --metric auc": "two classes",
    "train {data} --out new --method takfl --set lambdas=1,2": "3 numbers",
    "train {data} --out new --method takfl --set lambdas=1,-1,1": "negative",
    "train {data} --out new --method feddf --set lambdas=search": "3 numbers",
    "train {data} --out new --method takfl --prototypes mlp-8:0,mlp": "'mlp-8' gets none",
    "train {data} --out new --method takfl --prototypes mlp:1:2": "Can't read the prototype",
    "train {data} --out new --method takfl --prototypes mlp,cnn": "needs images",
    "train {data} --out new --method takfl --public_data one.csv": "Unknown column",
    "train {data} --out new --method fedavg --public_data one.csv": "Leave out --public_data",
    "train {data} --out new --method ddome --anchors nobody": "Unknown training client",
    "train {data} --out new --method ddome --anchors f,g+f": "names a client twice",
    "train {data} --out new --method pfedmoe --adapt": "Leave out --adapt",
    "train {data} --out new --method pfedmoe --architectures nobody=mlp": "Unknown training client",
    "train {data} --out new --method lss --init {run}": "a run with one model",
    "evaluate {run} --diagnostics": "such as lss or fedavg",
    "evaluate {run} --target_accuracy 80": "such as 0.8",
    "export {run} --out new --client f": "Leave out --client",
    "join {run} {csv} --out new": "needs no training",
    "sweep {data} --out new --method ddome": "Say what to try",
    "sweep {data} --out new --method ddome --over top_k": "NAME=A,B",
    "sweep {data} --out new --method ddome --over topk=1,2": "Did you mean 'top_k'",
    "sweep {data} --out new --method ddome --over top_k=1,two": "whole number",
    "sweep {data} --out new --method ddome --over top_k=8,9": "K = 8",
    "sweep {data} --out new --method pfedmoe --over rounds=1,2": "no validation rows",
    "compare {data} --out new --metric rmse": "no metric of classification",
    "compare {data} --out new --methods fedavg,ddom": "Did you mean 'ddome'",
    "compare {data} --out new --methods fedavg+top_k=1": "Unknown option 'top_k'",
    "compare {data} --out new --methods fedavg+metric=brier": "the same for all",
    "compare {data} --out new --methods fedavg,ddome --over top_k=1,2": "nothing to choose",
    "compare {digits} --out new --methods fedavg --vary client": "were generated",
    "compare {data} --out taken --methods fedavg": "holds something else",
    "train {data} --out new --method fedavg --ray_address here:1": "--runtime ray",
    "train {data} --out new --method fedavg --runtime ray --ray_address here": "No Ray answers",
    "train {data} --out new --method fedavg --runtime ray --strategy mirrored": "--runtime local",
    "report {data}": "no run or comparison",
    "export {run} --out new --prototype large": "no prototypes",
    "merge --base one.csv one.csv --out new.keras": "not a plain .keras",
    "merge --base a.keras b.keras --out new.keras --rule adamerging": "Pass --data",
    "partition {csv} --out . --label outcome": "holds something else",
    "partition {csv} --out new --label outcome --data_shares 1:0": "above 0",
    "evaluate {data}": "is a fedweave dataset, not a run",
    "export {run} --out taken": "holds something else",
    "predict taken {csv} --out new": "holds no export",
    "predict {model} one.csv --out new": "Unknown column",
    "predict {model} {csv} --out one.csv": "holds something else",
    "demo --out taken": "holds something else",
}


@pytest.mark.parametrize("line", BAD)
def test_bad_input_gets_one_message_and_changes_nothing(
    line, clinics_file, clinics, digits, routed_run, routed_model, tmp_path, refused
):
    (tmp_path / "taken").mkdir()
    for name, text in {
        "taken/mine": "!",
        "empty.csv": "",
        "header.csv": "a,label\n",
        "one.csv": "a,label\n1,x\n2,x\n",
    }.items():
        (tmp_path / name).write_text(text)
    np.savez("objects.npz", x=np.array([{}]), y=[0])
    np.savez("words.npz", x=np.full((2, 4, 4), "a"), y=[0, 1])
    words = line.format(
        csv=clinics_file, data=clinics, digits=digits, run=routed_run, model=routed_model
    )
    assert BAD[line] in refused(words, clinics.parent)


def test_flags_override_set_which_overrides_the_config_and_hyphens_work(tmp_path):
    (tmp_path / "c.toml").write_text("rounds = 1\nseed = 1\nbatch-size = 1\n")
    line = f"train d --out r --config {tmp_path}/c.toml --set seed=2 --set rounds=2 --rounds=3 --local-epochs 4"
    expected = {
        "data": "d",
        "out": "r",
        "batch_size": 1,
        "seed": "2",
        "rounds": "3",
        "local_epochs": "4",
    }
    assert parse(line.split()) == ("train", expected)


def test_inspect_describes_every_kind_of_folder(clinics, routed_run, routed_model, capsys):
    for folder, expected in (
        (clinics, "Categories (1): ward"),
        (routed_run, "12 of 12"),
        (routed_model, "age_years"),
    ):
        assert main(["inspect", str(folder)]) == 0
        assert expected in capsys.readouterr().out
        assert main(["inspect", str(folder), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["classes"] == ["ill", "well"]


def without(modules, *lines):
    """Runs command lines in one new process that can't import `modules`. It stops at a failure."""
    program = f"""
import sys
sys.modules.update(dict.fromkeys({modules}))
from pipelines.cli.main import main, prepare_process
prepare_process()
sys.exit(next(filter(None, (main(line.split()) for line in sys.argv[1:])), 0))
"""
    return processes.run(sys.executable, "-c", program, *lines)


def test_help_needs_no_tensorflow():
    assert "partition" in without(["tensorflow"], "--help").stdout
    assert "--learning_rate" in without(["tensorflow"], "train --help").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere --out run --method fedavg", "nowhere does not exist"),
        ("export DATA/parts --out model", "is not a fedweave run"),
        ("train DATA --out run --method fedavg --model mpl", "mlp"),
        ("compare DATA --out run --methods fedavg,fedporx", "fedprox"),
    ],
)
def test_a_wrong_path_or_name_is_refused_without_tensorflow(clinics, line, message):
    done = without(["tensorflow"], line.replace("DATA", str(clinics)))
    assert done.returncode == 2
    assert message in done.stderr


def test_only_training_needs_tff_and_says_how_to_install_it(
    clinics, clinics_file, routed_run, export_notice, tmp_path
):
    blocked = ["tensorflow_federated"]
    done = without(blocked, f"train {clinics} --out {tmp_path}/run --method ddome")
    assert done.returncode == 2
    assert done.stderr.splitlines()[1].strip() in (processes.ROOT / "README.md").read_text()
    done = without(
        blocked,
        f"partition {clinics_file} --label outcome --out {tmp_path}/data",
        f"export {routed_run} --out {tmp_path}/model",
        f"predict {tmp_path}/model {clinics_file} --out {tmp_path}/out.csv",
    )
    assert (done.returncode, done.stderr) == (0, export_notice)
    assert (tmp_path / "out.csv").exists()


def test_every_runtime_and_strategy_trains_the_same_model_without_warnings(clinics, tmp_path):
    def command(name):
        flags = "--method ddome --anchors dataset --anchor_rounds 1 --rounds 2 --pretrain_steps 5"
        return f"train {clinics} --out {tmp_path / name} {flags}".split()

    def weights(name):
        return np.load(tmp_path / name / "checkpoints" / "0000002" / "state.npz")

    assert main(command("default")) == 0  # the demo's test checks what this runtime prints
    for flag, name in (("--runtime", "tff"), ("--strategy", "mirrored")):
        done = processes.run(processes.FEDWEAVE, *command(name), flag, name, isolated=True)
        assert done.returncode == 0, done.stderr
        progress = ("Training", "Pretraining", "Round")
        assert all(line.startswith(progress) for line in done.stderr.splitlines())
        for key, expected in weights("default").items():
            np.testing.assert_allclose(weights(name)[key], expected, atol=1e-4)
    assert "CPU:0 and CPU:1" in done.stderr
