import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_models.base.errors import InputError
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import MAIN, SERVER_FILE
from pipelines.data.splitting import keys
from pipelines.data.splitting.plan import LabelIndex, make_plan


def plan_of(labels, owners=None, times=None, **options):
    labels = np.asarray(labels)
    ids = [] if owners is None else [f"c{at}" for at in range(max(owners) + 1)]
    census = LabelIndex(
        [*map(str, range(labels.max() + 1))],
        labels,
        np.zeros(len(labels)),
        ids,
        owners,
        np.arange(len(labels), dtype=np.uint64),
        times,
    )
    return make_plan(census, PartitionOptions(**options, client_column="c" if ids else None))


def counts_of(plan, role):
    return np.array([client["label_counts"] for client in plan.clients if client["role"] == role])


SORTED = np.repeat(np.arange(10), 2000)


@given(
    labels=st.lists(st.integers(0, 5), min_size=2, max_size=300),
    scheme=st.sampled_from(
        [
            "iid",
            "labels:1",
            "labels:2",
            "dirichlet:0.001",
            "dirichlet:5",
            "shards:2",
            "quantity:0.01",
        ]
    ),
    clients=st.none() | st.integers(1, 40),
    domains=st.none() | st.integers(1, 8),
    server_share=st.sampled_from([None, 0, 0.5]),
    min_examples=st.none() | st.integers(1, 6),
    seed=st.integers(0, 9),
)
def test_every_row_has_one_place_and_every_client_can_train(labels, **options):
    try:
        plan = plan_of(labels, **options)
    except InputError as error:
        assert re.search("more (clients|classes|shards)|--min_examples", str(error))
        return
    unused = (plan.placements["part"] < 0).sum()
    held = sum(sum(client["shares"].values()) for client in plan.clients)
    assert held + sum(pool["examples"] for pool in plan.pools.values()) + unused == len(labels)
    assert bool(unused) == any("unused" in note for note in plan.notes)
    assert all(client["shares"]["main"] > 0 for client in plan.clients)
    assert all(client["examples"] >= (options["min_examples"] or 1) for client in plan.clients)


def test_label_skew_has_disjoint_anchors_and_novel_unseen_clients():
    plan = plan_of(SORTED, scheme="labels:4", clients=100, unseen_clients=20)
    anchors, train, unseen = (counts_of(plan, role) > 0 for role in ("anchor", "train", "unseen"))
    assert (len(anchors), len(train), len(unseen)) == (5, 95, 20)
    assert (anchors.sum(0) == 1).all() and (anchors.sum(1) == 2).all()
    assert (train.sum(1) == 4).all() and (unseen.sum(1) == 4).all()
    assert not set(map(bytes, train)) & set(map(bytes, unseen))


def test_with_domains_each_anchor_has_one_and_all_labels_and_the_server_has_every_one():
    plan = plan_of(SORTED, scheme="labels:4", domains=5)
    assert [client["domain"] for client in plan.clients if client["role"] == "anchor"] == [
        0,
        1,
        2,
        3,
        4,
    ]
    assert counts_of(plan, "anchor").all()
    pretrain = plan.placements[np.isin(plan.placements["part"], plan.pools["pretrain"]["parts"])]
    assert len(set(zip(pretrain["domain"], pretrain["label"], strict=True))) == 50


def test_iid_on_a_sorted_file_is_iid():
    counts = counts_of(plan_of(SORTED, scheme="iid", clients=20), "train")
    np.testing.assert_allclose(counts / counts.sum(1, keepdims=True), 0.1, atol=0.025)


def test_dirichlet_is_as_skewed_as_its_parameter_says():
    for alpha in (0.3, 3):
        counts = counts_of(
            plan_of(SORTED, scheme=f"dirichlet:{alpha}", clients=100, anchors=0), "train"
        )
        assert counts.var() / counts.mean() ** 2 == pytest.approx(1 / alpha, rel=0.25)


def test_a_thousand_very_skewed_clients_all_reach_the_minimum_size():
    plan = plan_of(np.repeat(np.arange(10), 6000), scheme="dirichlet:0.1", clients=1000)
    assert min(sum(client["shares"].values()) for client in plan.clients) == 10
    assert any("topped up" in note for note in plan.notes)


def test_a_class_that_runs_out_is_reported():
    plan = plan_of([0] * 500 + [1] * 500 + [2] * 3, scheme="labels:2", clients=20)
    assert any("ran out" in note for note in plan.notes)


def test_a_clients_test_share_has_about_its_label_mix():
    rows = plan_of(SORTED, scheme="dirichlet:0.3", clients=10).placements
    for part in range(10):
        client_rows = rows[rows["part"] == part]
        test = np.bincount(client_rows["label"][client_rows["share"] == 1], minlength=10)
        sizes = np.bincount(client_rows["label"], minlength=10)
        assert (abs(test - 0.2 * sizes) <= 1 + 4 * np.sqrt(0.16 * sizes)).all()


def test_held_out_clients_of_a_column_keep_all_their_rows(random):
    owners = np.arange(2000) % 20
    plan = plan_of(random.integers(3, size=2000), owners, unseen_ids="c3,c4")
    held_out = {
        at: c["role"] for at, c in enumerate(plan.clients) if c["role"] in ("unseen", "validation")
    }
    assert [at for at, role in held_out.items() if role == "unseen"] == [3, 4]
    theirs = np.isin(owners, list(held_out))
    assert (plan.placements["part"][theirs] == owners[theirs]).all()
    assert not plan.placements["fit"][theirs].any()


def test_under_ten_clients_all_train_and_each_gives_a_validation_share(random):
    plan = plan_of(random.integers(2, size=400), np.arange(400) % 4)
    assert sorted(client["role"] for client in plan.clients) == [
        "anchor",
        "anchor",
        "train",
        "train",
    ]
    assert all(all(client["shares"].values()) for client in plan.clients)


@pytest.mark.parametrize("scheme", ["dirichlet:0.3", "iid"])
def test_tiers_get_their_shares_of_the_data_and_of_the_clients(scheme):
    plan = plan_of(SORTED, scheme=scheme, clients=31, data_shares="1:3:6", client_shares="25:5:1")
    tiers = [
        [client["examples"] for client in plan.clients if client.get("tier") == at]
        for at in range(3)
    ]
    assert list(map(len, tiers)) == [25, 5, 1]
    totals = np.array(list(map(sum, tiers)))
    np.testing.assert_allclose(totals / totals.sum(), [0.1, 0.3, 0.6], atol=0.01)


def test_a_minimum_size_holds_without_the_test_share_or_is_refused_at_once():
    plan = plan_of(SORTED, scheme="dirichlet:0.05", clients=200, min_examples=40)
    assert min(client["examples"] for client in plan.clients) == 40
    with pytest.raises(InputError, match="--min_examples 90 takes 23,660 examples"):
        plan_of(SORTED, scheme="dirichlet:0.05", clients=200, min_examples=90)


def test_shards_give_equal_clients_of_at_most_that_many_labels():
    held_out = {"unseen_clients": 0, "validation_clients": 0, "server_share": 0, "anchors": 0}
    plan = plan_of(SORTED, scheme="shards:2", clients=50, **held_out)
    counts = counts_of(plan, "train")
    assert {sum(client["shares"].values()) for client in plan.clients} == {400}
    assert set((counts > 0).sum(1)) == {1, 2}


def test_quantity_skew_varies_the_sizes_and_not_the_label_mix():
    counts = counts_of(plan_of(SORTED, scheme="quantity:2", clients=100, anchors=0), "train")
    sizes = counts.sum(1)
    assert sizes.var() / sizes.mean() ** 2 == pytest.approx(1 / 2, rel=0.3)
    assert np.abs(counts - sizes[:, None] / 10).mean() < 2  # the test shares are drawn by chance


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30)), max_size=200), st.integers(0, 9))
def test_by_time_a_client_is_tested_on_rows_no_earlier_than_any_it_gave_for_learning(more, seed):
    owners, times = np.array([(0, 0), (1, 0), (2, 0), *more]).T
    plan = plan_of(np.arange(len(owners)) % 2, owners, times, seed=seed, server_share=0.3)
    for client in range(3):
        is_clients = owners == client
        in_order = plan.placements["share"][is_clients][
            np.argsort(times[is_clients], kind="stable")
        ]
        turns = np.array([0, 2, 1])[in_order]  # main and the server's, validation, test
        assert (np.diff(turns) >= 0).all()
        assert (turns[-1] == 2) == (sum(plan.clients[client]["shares"].values()) > 1)


def places_by_client(rows, **options):
    """`rows` are (client id, label). Gives each client's role, and where each of its rows went."""
    names, labels = map(np.array, zip(*rows, strict=True))
    ids, owners = np.unique(names, return_inverse=True)
    index = LabelIndex(
        [*"abcd"],
        labels,
        np.full(len(rows), MAIN),
        ids.tolist(),
        owners,
        keys.mix(keys.of_names(names), keys.occurrences(owners)),
    )
    plan = make_plan(index, PartitionOptions(**options, client_column="c"))
    pools = {part: name for name, pool in plan.pools.items() for part in pool["parts"]}
    places = {c["id"]: [c["role"].replace("anchor", "train")] for c in plan.clients}
    for name, row in zip(names, plan.placements, strict=True):
        places[name].append((pools.get(row["part"]), row["share"], row["domain"]))
    return places


@pytest.mark.parametrize("options", [{}, {"validation_clients": 0, "domains": 3}])
@pytest.mark.parametrize("limit", [5000, 20])
def test_one_clients_rows_change_nothing_for_the_others(options, limit, random, monkeypatch):
    monkeypatch.setattr("pipelines.data.splitting.plan._DEFAULT_SERVER_ROWS", limit)
    rows = [(f"c{random.integers(20)}", random.integers(3)) for _ in range(900)]
    before = places_by_client(rows, **options)
    pools = {place[0] for places in before.values() for place in places[1:]}
    assert pools == {None, "pretrain", "validation", "public"}
    for name in ("c0", "c7", "c13"):
        first = [row[0] for row in rows].index(name)
        for changed in (
            [*rows[:first], *rows[first + 1 :]],
            [*[(name, 0)] * 300, *rows],
            [(owner, 3 if owner == name else label) for owner, label in rows],
        ):
            assert {**places_by_client(changed, **options), name: 0} == {**before, name: 0}


def test_with_fixed_counts_a_training_client_can_leave_without_changing_the_others(random):
    options = {"unseen_clients": 4, "validation_clients": 2, "server_share": 0.1}
    rows = [(f"c{random.integers(20)}", random.integers(3)) for _ in range(600)]
    before = places_by_client(rows, **options)
    assert before != places_by_client(rows, **options, seed=1)
    for name in (name for name, places in before.items() if places[0] == "train"):
        after = places_by_client([row for row in rows if row[0] != name], **options)
        assert {**after, name: 0} == {**before, name: 0}


def test_the_input_does_not_change_how_the_servers_own_file_is_split(random):
    labels, origins = random.integers(3, size=400), np.repeat([MAIN, SERVER_FILE], [300, 100])

    def pools_from(first):
        index = LabelIndex(
            [*"abc"],
            labels[first:],
            origins[first:],
            [],
            None,
            np.arange(first, 400, dtype=np.uint64),
        )
        plan = make_plan(index, PartitionOptions(server_data="server.csv"))
        return (plan.placements["part"][-100:] - len(plan.clients)).tolist()

    assert pools_from(0) == pools_from(7)
    assert np.bincount(pools_from(0)).tolist() == [40, 20, 40]


def test_small_clients_together_give_the_server_its_share(random):
    plan = plan_of(random.integers(2, size=12_000), np.arange(12_000) // 4, unseen_clients=0)
    sizes = [plan.pools[name]["examples"] for name in ("pretrain", "validation", "public")]
    assert plan.server_rows_from_clients == sum(sizes)
    # Of its four rows, a client keeps one to train on, and one or two to test on.
    np.testing.assert_allclose(sizes, 0.1 / 0.8 * 2700 * 1.8 * np.array([0.4, 0.2, 0.4]), rtol=0.2)
