"""The files in deploy/, as far as they can be checked without systemd or a container engine."""

import re
import shutil
import subprocess
import tomllib

import pytest

from pipelines.cli.parser import parse
from support import processes

DEPLOY, INSTALLED = processes.ROOT / "deploy", "/opt/fedweave/.venv/bin/fedweave"


@pytest.mark.parametrize("unit", sorted(DEPLOY.glob("*.service")), ids=lambda unit: unit.name)
def test_each_service_runs_a_valid_command(unit):
    program, *words = re.search(r"^ExecStart=(.*)", unit.read_text(), re.MULTILINE)[1].split()
    assert program == INSTALLED and parse(words)[0] == words[0]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="It needs systemd.")
def test_systemd_accepts_the_units(tmp_path):
    for unit in DEPLOY.glob("fedweave-*"):
        (tmp_path / unit.name).write_text(unit.read_text().replace(INSTALLED, processes.FEDWEAVE))
    command = ["systemd-analyze", "verify", *tmp_path.iterdir()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "fedweave-" not in done.stdout + done.stderr, done.stderr


def test_the_container_file_copies_all_that_the_wheel_needs():
    project = tomllib.loads((processes.ROOT / "pyproject.toml").read_text())
    needed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    lines = re.findall(r"^COPY (.*) \S+$", (DEPLOY / "Containerfile").read_text(), re.MULTILINE)
    copied = " ".join(lines).split()
    assert {*needed, project["project"]["readme"]} <= {*copied}
    assert all((processes.ROOT / name).exists() for name in copied)
