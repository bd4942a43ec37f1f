"""What a site holds: its parties, the clients inside them, and its file as it is today."""

import logging

import numpy as np
import pytest
import tensorflow as tf

from keras_models.experts.routing import CommonExpert, embedder
from keras_models.preprocessing.encoders import Encoder, Frozen, WindowEncoder
from pipelines.data.options import partition_options
from pipelines.runs.checkpoint import CLIENTS
from pipelines.sites.open_run import OpenRun
from pipelines.sites.party_states import PartyStates
from pipelines.sites.party_store import InnerClients, PartyStore
from pipelines.sites.site_rows import Misfit, Schema, SiteFile
from support import files
from support.sites import READING
from tff_algos.runtime import ClientHandle
from tff_algos.runtime.backends.sites.gate import Gate, Refusal


def _file(folder, rows, **options):
    path = files.write_csv(folder / "a.csv", rows)
    return SiteFile("a", path, partition_options(options), folder / "data")


def _rows(file):
    dataset = file.dataset
    return file.under(Schema(dataset.task.kind, dataset.classes, dataset.features))


def _open(rows, roster, folder, gate=None, **options):
    manifest = rows.dataset.manifest
    plan = {
        "run": "0" * 16,
        "purpose": "a test",
        "dataset": manifest | {"held_out_sites": []},
        "clients": [{"site": "b", "role": "train"}, *({"site": "a", **entry} for entry in roster)],
        "options": {"method": "fedavg", **options},
        "encoding": {"features": manifest["features"], "task": manifest["task"], "encoder": None},
        "encoder_weights": None,
        "method": None,
    }
    return OpenRun("a", plan, rows, folder, gate or Gate("a"), None)


@pytest.fixture(scope="module")
def clinics(tmp_path_factory):
    """Twelve clinics at one site, which holds two out as unseen. Two patients have a rare class."""
    header, *rows = files.clinic_rows(360)
    for row in rows[:2]:
        row[-1] = "odd"
    options = READING | {"unseen_ids": "k,l", "validation_clients": 0}
    return _rows(_file(tmp_path_factory.mktemp("clinics"), [header, *rows], **options))


def test_a_party_is_all_clients_of_a_role_without_their_rare_classes(clinics):
    training, unseen = clinics.parties()
    sizes = {"main": 60, "test": 0, "validation": 0}
    assert unseen == {"role": "unseen", "shares": sizes, "people": sizes, "clients": 2}
    odd, dataset = clinics.dataset.classes.index("odd"), clinics.dataset
    for share, size in training["shares"].items():
        whole = dataset.read(*dataset.numbers("train"), share=share)
        kept = whole.rows[whole.labels != odd] if share == "main" else whole.rows
        assert clinics.read_party("train", share).rows.tolist() == kept.tolist()
        assert size == len(kept)
    assert odd in clinics.for_person_privacy().read_party("train", "main").labels


def test_a_handle_of_a_party_stands_for_each_client_inside_it(clinics, tmp_path):
    run = _open(clinics, [{"role": "anchor"}, {"role": "unseen"}], tmp_path)
    handles = run.clients_in(ClientHandle(1, "rows", "test"))
    assert [handle.client for handle in handles] == [1 + (place << 40) for place in range(10)]
    for handle, part in zip(handles, clinics.dataset.numbers("train"), strict=True):
        expected = clinics.dataset.read(part, share="test")
        assert run.load(handle)[1].numpy().tolist() == expected.labels.tolist()
        assert run.people(handle).tolist() == expected.people.tolist()
    seeded = run.clients_in(ClientHandle(1, "member", arguments=(("id", 7),)))
    assert seeded[3].arguments == (("id", 7 + (3 << 40)),)
    for handle, reason in [
        (ClientHandle(0, "rows"), "another site's"),
        (handles[1], "another site's"),
        (ClientHandle(1, "rows", arguments=(("sample", 1),)), "a sample"),
        (ClientHandle(1, "member", "test"), "held out"),
        (ClientHandle(2, "member"), "held out"),
    ]:
        with pytest.raises(Refusal, match=reason):
            run.clients_in(handle)


def test_a_private_party_is_one_client_and_is_unscreened_only_under_a_budget(clinics, tmp_path):
    def classes(gate, **options):
        run = _open(clinics, [{"role": "train"}], tmp_path, gate, noise_multiplier=1, **options)
        (handle,) = run.clients_in(ClientHandle(1, "rows"))
        return len(np.unique(run.load(handle)[1]))

    assert classes(Gate("a")) == 2
    assert classes(Gate("a", budget=object()), privacy_unit="person") == 3
    with pytest.raises(Refusal, match="no privacy budget"):
        classes(Gate("a"), privacy_unit="person")


def test_a_run_that_lists_the_clients_inside_a_site_is_refused(clinics, tmp_path):
    with pytest.raises(Refusal, match="--init"):
        _open(clinics, [{"role": "train", "id_at_site": id} for id in "fg"], tmp_path)


def test_a_site_with_too_few_people_to_train_on_refuses(tmp_path):
    rows = [["x", "y"], *([number, "ab"[number % 2]] for number in range(10))]
    file = _file(tmp_path, rows, label="y")
    assert max(file.people_by_output().values()) < 5
    with pytest.raises(Misfit, match="fewer than 5 people to train on"):
        _rows(file).parties()


def test_one_receipt_names_all_states_of_a_party_until_no_checkpoint_lists_it(tmp_path):
    def states(*values):
        return [{"w": np.float32([value])} for value in values]

    kept = PartyStates(tmp_path, {0: "ann", 2: "bob"})
    first, second = kept.keep(states(1, 2)), kept.keep(states(1, 3))
    assert first == PartyStates(tmp_path / "other", {5: "x", 6: "y"}).keep(states(1, 2))
    kept.remove_all_but([second], [])
    assert len([*tmp_path.glob(f"{CLIENTS}/*/*")]) == 2

    restarted = PartyStates(tmp_path, kept.ids)
    assert [restarted.load(second, place)["w"] for place in (0, 1)] == [1, 3]
    (tmp_path / CLIENTS / restarted.entries(second)[1].file).write_bytes(b"damaged")
    for receipt in (first, second):
        with pytest.raises(Refusal, match=r"^its --state folder has lost a client's state. \w+ th"):
            restarted.load(receipt, 1)


def test_a_file_is_read_anew_only_if_it_has_changed_and_old_copies_go(tmp_path, caplog):
    header, *rows = (row[1:] for row in files.clinic_rows(100))
    rows[0][0] = "9999"
    file = _file(tmp_path, [header, *rows], label="outcome", test_share=0.01)
    with caplog.at_level(logging.WARNING, "fedweave"):
        before = _rows(file)
        before.parties()
        file.refresh()
        assert _rows(file) is before
    assert caplog.text.count("numbers: 1") == 1

    numeric = [{**feature, "type": "category"} for feature in file.dataset.features]
    file.under(Schema("classification", file.dataset.classes, numeric))
    assert len([*(tmp_path / "data").iterdir()]) == 2
    files.write_csv(tmp_path / "a.csv", [header, *rows[50:]])
    file.refresh()
    assert sum(_rows(file).parties()[0]["shares"].values()) == 50
    assert len([*(tmp_path / "data").rglob("*.parquet")]) == 1

    files.write_csv(tmp_path / "a.csv", [header, *rows[50:], ["SECRET"]])
    with pytest.raises(
        Misfit, match=r"^its file can no longer be read, and its own output says why$"
    ):
        file.refresh()
    assert not [*tmp_path.rglob("*.parquet")]
    files.write_csv(tmp_path / "a.csv", [header, *rows[50:]])
    file.refresh()
    assert sum(_rows(file).parties()[0]["shares"].values()) == 50


@pytest.mark.parametrize("reader", ["words", "frozen", "windows"])
def test_a_rare_word_changes_no_encoded_training_row(reader, tmp_path):
    def encoded(name, ending):
        (folder := tmp_path / name).mkdir()
        texts = [["cough", "fever"][n % 2] + " and pain" + ending * (n < 4) for n in range(40)]
        rows = [["mrn", "ward", "note", "y"], *([n, n % 3, t, t[0]] for n, t in enumerate(texts))]
        options = {"task": "next_token", "drop": "y"} if reader == "windows" else {"label": "y"}
        rows = _rows(_file(folder, rows, text="note", client_column="ward", **options))
        features = [{**rows.dataset.features[0], "tokenizer": {"length": 16}}]
        encoder = WindowEncoder(features) if reader == "windows" else Encoder(features)
        if reader == "frozen":
            spec = encoder.spec_of("bag-4", 2)
            start = CommonExpert(embedder(spec.build(0), 2).get_weights(), *np.float32([[0], [1]]))
            encoder = Encoder(features, Frozen(spec, start))
        clients = InnerClients(rows, {0: "train"}, are_merged=False)
        store = PartyStore(clients, encoder, folder)
        loaded = {number: store.load(ClientHandle(number, "rows")) for number in clients.clients}
        assert all(len(store.people(n, "main")) == len(x) > 0 for n, (x, _) in loaded.items())
        return tf.concat([x for x, _ in loaded.values()], 0).numpy()

    rare = "Z" if reader == "windows" else " zebra"
    plain = encoded("plain", "")
    np.testing.assert_array_equal(encoded("rare", rare), plain)
    assert len(np.unique(plain, axis=0)) == 2
