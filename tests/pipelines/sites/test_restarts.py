import functools

import pyarrow.parquet as pq
import pytest

import pipelines
from support import files
from support.sites import Federation


def test_a_run_resumes_after_a_sites_libraries_change_but_not_after_its_rows_do(
    two_sites, tmp_path, monkeypatch
):
    rows, run = two_sites["a"], tmp_path / "run"
    options = {"method": "fedavg", "model": "linear", "pretrain_steps": 0}
    with Federation(tmp_path, {"a": rows}, label="outcome") as federation:
        pipelines.train(federation.kit, run, rounds=0, **options)
        (part,) = (tmp_path / "a").rglob("*.parquet")
        before = part.read_bytes()

        other_bytes = functools.partial(pq.ParquetWriter, compression="gzip")
        monkeypatch.setattr(pq, "ParquetWriter", other_bytes)
        for _ in range(2):
            federation.start("a")
        assert part.read_bytes() != before
        assert pipelines.train(federation.kit, run, resume=True, rounds=1)["rounds"] == 1

        federation.stop("a")
        files.write_csv(tmp_path / "a.csv", [rows[0], ["77", *rows[1][1:]], *rows[2:]])
        federation.start("a")
        with pytest.raises(pipelines.InputError, match="has changed since the run began"):
            pipelines.train(federation.kit, run, resume=True, rounds=2)
