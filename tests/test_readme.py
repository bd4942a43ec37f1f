import contextlib
import re
import sys

import numpy as np

from pipelines.cli.main import main
from support import files, processes

README = (processes.ROOT / "README.md").read_text()


def test_the_example_script_routes_a_new_client():
    script = processes.ROOT / "examples" / "ddome_script.py"
    done = processes.run(sys.executable, script)
    assert (done.returncode, done.stderr) == (0, "")
    expert, accuracy = re.findall(r"[\d.]+", done.stdout)
    assert (expert, float(accuracy) > 0.7) == ("1", True)


def test_the_demo_runs_offline_and_ends_with_a_table_a_picture_and_a_prediction(
    export_notice, tmp_path
):
    done = processes.run(processes.FEDWEAVE, "demo", isolated=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    progress = done.stderr.removesuffix(export_notice).splitlines()
    assert all(line.startswith(("Training", "Pretraining", "Round")) for line in progress)
    common, *figures = map(float, re.findall(r"([\d.]+)%", done.stdout))
    fedavg, ddome = np.reshape(figures, (2, 2))  # each plain, and with --adapt
    assert (common < fedavg).all() and (fedavg < ddome).all()
    assert (tmp_path / "fedweave-demo" / "routing.png").read_bytes().startswith(b"\x89PNG")
    right, rows = map(int, re.search(r"(\d+) of its (\d+) digits", done.stdout).groups())
    assert right > 0.7 * rows


def test_the_four_commands_run(tmp_path):
    header = ["hospital", "age", "dose", "ward", "disease"]
    for name in ("patients.csv", "new_hospital.csv"):
        files.write_csv(tmp_path / name, [header, *files.clinic_rows(240)[1:]])
    commands = re.findall(r"^fedweave (\w+ .*--out.*)$", README, re.MULTILINE)
    assert len(commands) == 4
    with contextlib.chdir(tmp_path):
        for command in commands:
            quick = (
                " --rounds 2 --model mlp-4 --learning_rate 0.1 --gate_width 4"
                * command.startswith("train")
            )
            assert main((command + quick).split()) == 0
    assert len(files.read_csv(tmp_path / "predictions.csv")) == 240
