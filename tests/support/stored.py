"""Writes the fixtures of today's stored formats: `python -m support.stored tests/stored/NAME`."""

import json
import os
import sys
from pathlib import Path

import pipelines
from support import files
from tfx_artifacts.store import folders

TINY = {"model": "mlp-3", "pretrain_steps": 10, "clients_per_round": 2, "checkpoint_every": 1}


def without_paths(folder, kind):
    manifest = json.dumps(folders.read_manifest(folder, kind)).replace(f"{Path.cwd()}/", "")
    folders.write_manifest(folder, kind, json.loads(manifest))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    rows = [row for row in files.clinic_rows(480) if row[0] in ("clinic", "007", "7", "a/b")]
    files.write_csv(Path("rows.csv"), rows)
    pipelines.partition(
        "rows.csv", "data", label="outcome", client_column="clinic", server_share=0.3
    )
    personal = {"method": "pfedmoe", "architectures": "mlp-3", "gate_width": 2, "local_epochs": 1}
    pipelines.train("data", "personal", rounds=2, **personal, **TINY)
    pipelines.train("data", "private", method="fedavg", noise_multiplier=1, rounds=2, **TINY)
    pipelines.export("private", "model")
    pipelines.predict("model", "rows.csv", "predictions.csv")
    Path("model/lineage.sqlite").unlink()
    routed = {"method": "ddome", "experts": 2, "cached_experts": 1, "gate_width": 2, "adapt": True}
    pipelines.train("data", "routed", rounds=2, **routed, **TINY)
    small = {**TINY, "model": "table-2-3", "learning_rate": 0.1, "logit_adjustment": False}
    pipelines.train("data", "chosen", rounds=2, **small)
    without_paths(Path("data"), "dataset")
    for run in ("personal", "private", "routed", "chosen"):
        without_paths(Path(run), "run")
