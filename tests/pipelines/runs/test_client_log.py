import numpy as np
import pytest

import pipelines
from pipelines.runs.run import Run
from support import files


def test_the_log_has_each_clients_loss_and_update_norm_and_survives_a_crash(clinics, tmp_path):
    run, log = tmp_path / "run", tmp_path / "run/client_metrics.csv"
    options = {"method": "fedavg", "model": "linear", "pretrain_steps": 0, "clients_per_round": 1}
    pipelines.train(clinics, run, rounds=1, log_clients=True, **options)
    (row,), stored = files.read_csv(log), Run(run)
    before, after = (
        np.load(end.state_file) for end in (stored.checkpoint(0), stored.last_checkpoint())
    )
    moved = [after[key] - before[key] for key in before if "trainable" in key]
    assert float(row["update_norm"]) == pytest.approx(
        np.sqrt(sum(np.sum(d**2) for d in moved)), 1e-4
    )

    log.write_text(log.read_text() + "2,lost,1,1,1\n1")
    pipelines.train(clinics, run, rounds=3, resume=True)
    sizes = {c["id"]: c["shares"]["main"] for c in pipelines.inspect(clinics)["clients"]}
    for logged, total in zip(
        files.read_csv(log), files.read_csv(run / "metrics.csv")[1:], strict=True
    ):
        assert (logged["round"], int(logged["examples"])) == (
            total["round"],
            sizes[logged["client"]],
        )
        assert float(logged["loss"]) == pytest.approx(float(total["loss"]))
