import hashlib

import numpy as np
import pyarrow.parquet as pq
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.data.dataset import SHARES, Dataset
from pipelines.data.job import blocks
from pipelines.data.parts import part_path
from pipelines.data.readers import table
from support import files

BY_CLINIC = {"label": "outcome", "client_column": "clinic", "anchors": 3}


def everything(dataset):
    parts = len(dataset.clients) + sum(len(pool["parts"]) for pool in dataset.pools.values())
    return {
        (part, share): dataset.read(part, share=share) for part in range(parts) for share in SHARES
    }


def test_every_image_is_in_one_place_as_its_domain_shows_it(digits, digits_file):
    dataset, file = Dataset(digits), np.load(digits_file)
    x, y = (np.concatenate([file[f"{key}_train"], file[f"{key}_test"]]) for key in "xy")
    found = everything(dataset)
    assert sorted(np.concatenate([stored.rows for stored in found.values()])) == list(range(1797))
    for (part, _), stored in found.items():
        assert (stored.labels == y[stored.rows]).all()
        if part < len(dataset.clients):
            domain = dataset.clients[part]["domain"]
            seen = 255 - x[stored.rows] if domain == 4 else np.rot90(x[stored.rows], domain, (1, 2))
            np.testing.assert_array_equal(stored.inputs["inputs"], seen)
    assert dataset.read(*dataset.pools["global_test"]["parts"]).rows.tolist() == list(
        range(1500, 1797)
    )


def test_inspect_counts_clients_without_their_test_share(digits):
    found, dataset = pipelines.inspect(digits), Dataset(digits)
    assert (found["examples"], found["classes"][:2]) == (1797, ["zero", "one"])
    for number, client in enumerate(found["clients"]):
        assert (
            client["label_counts"]
            == np.bincount(dataset.read(number).labels, minlength=10).tolist()
        )
        assert client["examples"] == sum(client["label_counts"])


def test_client_ids_are_kept_as_typed(clinics):
    assert [client["id"] for client in Dataset(clinics).clients] == sorted(files.CLINICS)


def test_the_same_seed_gives_the_same_bytes_with_two_workers(digits, digits_file, tmp_path):
    options = {"scheme": "labels:4", "domains": 5, "clients": 15}
    workers = ["--direct_num_workers=2", "--direct_running_mode=multi_threading"]
    again = pipelines.partition(digits_file, tmp_path / "again", beam_options=workers, **options)
    other = pipelines.partition(digits_file, tmp_path / "other", seed=1, **options)
    assert files.snapshot(again) == files.snapshot(digits)
    assert Dataset(other).manifest["fingerprint"] != Dataset(digits).manifest["fingerprint"]


def test_statistics_come_from_training_rows_alone(tmp_path, monkeypatch):
    rows = [[*row, f"p{at}"] for at, row in enumerate(files.clinic_rows())]
    rows[0][-1] = "patient_id"  # so that a row keeps its side when its cells change
    dataset = Dataset(
        pipelines.partition(
            files.write_csv(tmp_path / "in.csv", rows), tmp_path / "first", **BY_CLINIC
        )
    )
    fit = dataset.read(*dataset.numbers("anchor", "train"), *dataset.pools["pretrain"]["parts"])
    for at in set(range(600)) - set(fit.rows):
        rows[at + 1][1:4] = ["", f"{at / 100}", "leaked"]
    monkeypatch.setattr(table, "_BLOCK_CELLS", 1)  # and through many blocks and buckets
    monkeypatch.setattr(blocks, "_BUCKET_VALUES", 2000)
    out = pipelines.partition(
        files.write_csv(tmp_path / "in.csv", rows), tmp_path / "out", **BY_CLINIC
    )

    age, dose, ward = Dataset(out).features
    assert (age["flag_missing"], dose["flag_missing"]) == (False, True)
    assert dose["mean"] == pytest.approx(np.nanmean(fit.inputs["dose"]))
    assert dose["scale"] == pytest.approx(np.nanstd(fit.inputs["dose"]))
    assert sorted(ward["vocabulary"]) == ["", "day, care", "east", "west"]


def test_the_server_can_have_a_file_of_its_own_or_nothing(clinics_file, tmp_path):
    rows = [row[:0:-1] for row in files.clinic_rows(50, seed=1)]  # reordered, without clinics
    server = files.write_csv(tmp_path / "server.csv", rows)
    stored = Dataset(
        pipelines.partition(clinics_file, tmp_path / "own", server_data=server, **BY_CLINIC)
    )
    parts = [part for pool in stored.pools.values() for part in pool["parts"]]
    assert sorted(stored.read(*parts).rows) == list(range(600, 650))
    none = Dataset(
        pipelines.partition(clinics_file, tmp_path / "none", server_share=0, **BY_CLINIC)
    )
    assert not any(pool["examples"] for pool in none.pools.values())


def test_a_table_in_an_npz_with_a_client_array(tmp_path, random):
    x = np.asfortranarray(random.normal(size=(60, 3)))
    np.savez(
        tmp_path / "in.npz", x=x, y=np.arange(60.0)[:, None] % 2, site=np.repeat([b"a", b"b"], 30)
    )
    dataset = Dataset(
        pipelines.partition(tmp_path / "in.npz", tmp_path / "out", client_column="site")
    )
    stored = dataset.read(1)
    assert (dataset.classes, dataset.clients[1]["id"], stored.rows.min() >= 30) == (
        ["0", "1"],
        "b",
        True,
    )
    np.testing.assert_array_equal(stored.inputs["x2"], np.float32(x[stored.rows, 2]))


def test_the_test_splits_cells_never_decide_a_columns_type(tmp_path):
    (tmp_path / "in").mkdir()
    for name, grade in (("train", lambda at: at % 3), ("test", lambda at: "not taken")):
        rows = [[row[0], grade(at), row[4]] for at, row in enumerate(files.clinic_rows())]
        files.write_csv(
            tmp_path / "in" / f"{name}.csv", [["clinic", "grade", "outcome"], *rows[1:]]
        )
    with pytest.raises(pipelines.InputError, match=r"test\.csv, line 2: 'not taken'"):
        pipelines.partition(tmp_path / "in", tmp_path / "out", **BY_CLINIC)


def test_the_servers_file_may_not_hold_a_held_out_client(clinics_file, tmp_path):
    server = files.write_csv(tmp_path / "server.csv", files.clinic_rows(6))
    with pytest.raises(pipelines.InputError, match="'f', a held-out client"):
        pipelines.partition(
            clinics_file,
            tmp_path / "out",
            server_data=server,
            unseen_ids="f",
            validation_clients=0,
            **BY_CLINIC,
        )


def test_test_images_without_labels_are_left_out(tmp_path):
    x = np.arange(40 * 16, dtype=np.uint8).reshape(40, 4, 4)
    np.savez(tmp_path / "in.npz", x=x, y=np.arange(40) % 2, x_test=x)
    found = pipelines.inspect(pipelines.partition(tmp_path / "in.npz", tmp_path / "out"))
    assert (found["examples"], found["notes"][0]) == (
        40,
        "x_test is left out, as there is no y_test.",
    )


def test_free_text_is_nothing_to_learn_from(tmp_path):
    rows = [["title", "label"], *([f"headline {min(at, 396)}", str(at % 2)] for at in range(400))]
    with pytest.raises(pipelines.InputError, match="no column to learn from"):
        pipelines.partition(files.write_csv(tmp_path / "in.csv", rows), tmp_path / "out")


def rows_by_client(path):
    dataset = Dataset(path)
    return {
        client["id"]: {share: dataset.read(number, share=share).rows.tolist() for share in SHARES}
        for number, client in enumerate(dataset.clients)
    }


def test_a_large_client_is_written_in_pieces_and_reads_the_same(
    clinics, clinics_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(table, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(blocks, "_BUCKET_VALUES", 24 * 10)  # ten rows
    out = pipelines.partition(clinics_file, tmp_path / "out", **BY_CLINIC)
    groups = pq.read_metadata(part_path(out, 0))
    assert max(groups.row_group(at).num_rows for at in range(groups.num_row_groups)) < 20
    assert rows_by_client(out) == rows_by_client(clinics)
    assert Dataset(out).features[0] == pytest.approx(Dataset(clinics).features[0])


def test_the_manifest_records_each_file_read_or_one_entry_for_many(clinics, clinics_file, tmp_path):
    content = clinics_file.read_bytes()
    assert Dataset(clinics).manifest["inputs"] == [
        {
            "path": str(clinics_file),
            "bytes": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
    ]
    many = [files.write_table(tmp_path / f"{at}.csv", [["a"]]) for at in range(101)]
    (before,) = blocks.listed(blocks.digests_of(many))
    many[50].write_bytes(b"b\r\n")
    (after,) = blocks.listed(blocks.digests_of(many))
    assert (after["path"], after["bytes"], after["files"]) == (str(tmp_path), 303, 101)
    assert after["sha256"] != before["sha256"]


def test_tolerated_rows_are_listed_and_the_rest_is_as_the_clean_file(clinics, tmp_path):
    rows = files.clinic_rows()
    rows[300:300] = [["f", "=1+1", "1", "east", "ill"], ["f", "40"], ["", "40", "1", "east", "ill"]]
    path = files.write_csv(tmp_path / "in.csv", rows)
    path.write_bytes(path.read_bytes() + b'f,40,1,"east"ern,ill\n')
    out = pipelines.partition(path, tmp_path / "out", max_rejects=0.01, **BY_CLINIC)
    found, rejects = Dataset(out).manifest, files.read_csv(out / "rejects.csv")
    assert (found["examples"], found["rejects"]) == (600, 4)
    assert found["fingerprint"] == Dataset(clinics).manifest["fingerprint"]
    assert [(row["file"], int(row["line"])) for row in rejects] == [
        (str(path), n) for n in (301, 302, 303, 605)
    ]
    assert rejects[0]["reason"].startswith("'=1+1' is not a finite number")
    with pytest.raises(pipelines.InputError, match=r"--max_rejects 3 allows: at least 4.*line 301"):
        pipelines.partition(path, tmp_path / "other", max_rejects=3, **BY_CLINIC)


def test_a_map_gives_clients_by_row_number_counting_bad_rows_or_by_a_column(tmp_path):
    rows = [
        ["code", "a", "y"],
        *([f"p{at}", at % 5, "" if at == 2 else at % 2] for at in range(40)),
    ]
    path = files.write_csv(tmp_path / "in.csv", rows)
    for key, name in (("Row", "{}"), ("code", "p{}")):
        pairs = [["client", key], *(["ab"[at < 10], name.format(at)] for at in range(30))]
        client_map = files.write_csv(tmp_path / "map.csv", pairs)
        out = pipelines.partition(
            path, tmp_path / key, client_map=client_map, max_rejects=1, server_share=0
        )
        held = {
            n: sorted(np.concatenate([*shares.values()]))
            for n, shares in rows_by_client(out).items()
        }
        assert held == {"a": list(range(9, 29)), "b": list(range(9))}
        assert Dataset(out).manifest["unused_examples"] == 10


def test_columns_get_types_and_warnings_and_the_time_is_no_feature(tmp_path):
    rows = [["when", "site", "no.", "born", "zip", "seen", "y"]]
    for at in range(60):
        day = f"{28 - at % 28}/{3 - at // 28}/2024"  # later rows are earlier
        rows.append(
            [
                day,
                at % 2,
                1000 + at,
                day,
                at % 3,
                f"202401{at % 9 + 10}",
                ["Ill", "ill", "well"][at % 3],
            ]
        )
    out = pipelines.partition(
        files.write_csv(tmp_path / "in.csv", rows),
        tmp_path / "out",
        client_column="site",
        time_column="when",
        categorical="ZIP",
        dates="seen",
        server_share=0,
    )
    found = pipelines.inspect(out)
    assert [(f["column"], f["type"], f.get("date_order")) for f in found["features"]] == [
        ("born", "number", "day_first"),
        ("zip", "category", None),
        ("seen", "number", "day_first"),
    ]
    assert found["features"][2]["mean"] == pytest.approx(19736, abs=1)
    assert rows_by_client(out)["0"]["test"] == [0, 2, 4, 6, 8, 10]
    notes = " ".join(found["notes"])
    assert "row ids, and are left out: no." in notes and "Equal labels are one class" in notes


def test_it_is_said_when_named_clients_rows_go_to_the_server(clinics, digits, capsys):
    dataset = Dataset(clinics)
    taken = sum(pool["examples"] for pool in dataset.pools.values())
    assert dataset.server_rows_from_clients == taken
    for folder, is_said in ((clinics, True), (digits, False)):
        main(["inspect", str(folder)])
        assert ("--server_share 0" in " ".join(capsys.readouterr().out.split())) == is_said
