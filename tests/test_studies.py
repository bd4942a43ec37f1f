"""The study files in benchmarks/studies, and the commands that their headers give."""

import dataclasses
import json
import re
import runpy
import shlex
import shutil

import numpy as np
import pytest

from pipelines.cli.main import main
from pipelines.cli.parser import parse
from pipelines.data.options import partition_options
from pipelines.experiments.variants import read_variants
from pipelines.options.commands import CompareOptions
from support import processes

BENCHMARKS = processes.ROOT / "benchmarks"
STUDIES = sorted((BENCHMARKS / "studies").glob("*.toml"))
INPUTS = runpy.run_path(BENCHMARKS / "make_inputs.py")


def commands(study):
    lines = re.findall(r"^#   (.*\n)", study.read_text(), re.MULTILINE)
    return [shlex.split(line) for line in "".join(lines).replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("study", STUDIES, ids=lambda path: path.stem)
def test_a_study_resolves_to_valid_variants_on_data_that_it_partitions(study, monkeypatch):
    monkeypatch.chdir(processes.ROOT)
    files = {
        f"data/{name}"
        for name in re.findall(r"`(\w+\.(?:npz|csv\S*))`", (BENCHMARKS / "README.md").read_text())
    }
    datasets, comparisons = set(), 0
    for program, *words in commands(study):
        if program == "python":
            assert (processes.ROOT / words[0]).exists()
            files |= {f"data/{name}" for name in INPUTS["MAKERS"]} & {words[1]}
            continue
        command, options = parse(words)
        out = options.pop("out")
        if command == "partition":
            assert options.pop("input") in files
            partition_options(options)
            datasets.add(out)
            continue
        assert options.pop("data") in datasets
        if command == "compare":
            assert f"benchmarks/studies/{study.name}" in words
            names = {field.name for field in dataclasses.fields(CompareOptions)} & options.keys()
            methods = CompareOptions(**{name: options.pop(name) for name in names}).methods
            tables, over = options.pop("variants", {}), options.pop("over", ())
            variants = read_variants(methods or ["fedavg"] * (not tables), tables, options, over)
            assert len({len(variant.grid) for variant in variants}) == 1  # none is sampled down
            comparisons += 1
    assert comparisons


def test_a_shrunk_study_runs_from_the_commands_in_its_header(tmp_path, monkeypatch, random):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(BENCHMARKS / "studies", "benchmarks/studies")
    (tmp_path / "data").mkdir()
    y = np.arange(800) % 2
    x = (random.integers(100, size=(800, 4, 4, 3)) + 150 * y[:, None, None, None]).astype("uint8")
    np.savez("data/office_caltech10_64.npz", x=x, y=y, client=np.arange(800) // 200)

    make, partition, compare = commands(BENCHMARKS / "studies" / "lss_lora.toml")
    INPUTS["make"](tmp_path / make[2])
    assert main(partition[1:]) == 0
    assert main([*compare[1:], "--model", "linear", "--rounds", "1", "--seeds", "1"]) == 0

    comparison = json.loads((tmp_path / "runs/lss_lora/study/comparison.json").read_text())
    assert [*comparison["variants"]] == ["LSS", "FedAvg, equal compute"]
    for variant in comparison["variants"].values():
        (repeat,) = variant["repeats"]
        rates = [trial["settings"]["learning_rate"] for trial in repeat["trials"]]
        assert rates == [0.001, 0.003, 0.01]
    best = comparison["protocols"]["own_test"]["methods"][0]
    sizes = [row["examples"] for row in best["clients"].values()]
    assert best["mean"] > 0.9 and sizes == pytest.approx([100] * len(sizes), abs=20)
