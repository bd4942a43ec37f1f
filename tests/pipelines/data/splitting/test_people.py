"""Plans that deal whole people."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES
from pipelines.data.options import PartitionOptions
from pipelines.data.splitting import keys
from pipelines.data.splitting.people import People
from pipelines.data.splitting.plan import LabelIndex, make_plan


def plan_of(people, owners=None, times=None, *, grouped=True, **options):
    people = np.asarray(people)
    ids = [] if owners is None else [f"c{number}" for number in range(max(owners) + 1)]
    settings = PartitionOptions(**options, client_column="c" if ids else None)
    named = People(keys.of_names(people.astype(str)), settings.seed) if grouped else None
    labels = (people + np.arange(len(people)) // 7) % 3
    index = LabelIndex(
        [*"abc"],
        labels,
        np.zeros(len(people)),
        ids,
        owners,
        np.arange(len(people), dtype=np.uint64),
        times,
        None,
        named,
    )
    return make_plan(index, settings)


def sides_of(plan, people):
    """Maps each person to the places of their rows: a share of the clients, or a server's pool."""
    pools = {part: name for name, pool in plan.pools.items() for part in pool["parts"]}
    sides = {}
    for person, row in zip(people, plan.placements, strict=True):
        sides.setdefault(person, set()).add(pools.get(row["part"], row["share"]))
    return sides


@given(
    people=st.lists(st.integers(0, 60), min_size=30, max_size=300),
    scheme=st.sampled_from([None, "iid", "labels:2", "dirichlet:0.1", "shards:2", "quantity:1"]),
    is_timed=st.booleans(),
    server_share=st.sampled_from([None, 0, 0.5]),
    seed=st.integers(0, 9),
)
def test_nobody_is_on_two_sides_and_every_client_can_train(people, scheme, is_timed, **options):
    people, rows = np.array(people), np.arange(len(people))
    owners = None if scheme else rows % 3  # so that people visit several clients
    if len(set(people)) < 10:
        people = rows // 3
    times = rows * 7.0 % 50 if is_timed else None
    plan = plan_of(people, owners, times, scheme=scheme, **options)
    assert all(len(sides) == 1 for sides in sides_of(plan, people).values())
    parts, shares = plan.placements["part"], plan.placements["share"]
    if scheme:
        assert all(len(set(parts[people == person])) == 1 for person in people)
    for number, client in enumerate(plan.clients):
        counts = [len(set(people[(parts == number) & (shares == s)])) for s in range(len(SHARES))]
        assert client["people"] == dict(zip(SHARES, counts, strict=True))
        assert client["people"]["main"] > 0


def test_people_keep_their_sides_when_the_file_is_reversed_and_grows():
    people = np.repeat(np.arange(900), 3)
    grown = np.r_[np.arange(900, 950), people[::-1], people[:40]]
    before, after = (sides_of(plan_of(rows, rows % 2), rows) for rows in (people, grown))
    for person, (side,) in before.items():  # the server's own pools are balanced anew
        assert after[person] == {side} or {type(side), *map(type, after[person])} == {str}
    tested = np.mean([sides == {SHARES.index("test")} for sides in before.values()])
    assert tested == pytest.approx(0.2, abs=0.04)
    assert sides_of(plan_of(people, people % 2, seed=1), people) != before


@pytest.mark.parametrize("seed", range(10))
def test_nobody_who_has_trained_is_tested_as_a_small_client_grows(seed):
    trained = set()
    for size in range(6, 60, 3):
        people = np.repeat(np.arange(size), 2)
        sides = sides_of(plan_of(people, people * 0, seed=seed), people)
        tested = {person for person in sides if sides[person] == {SHARES.index("test")}}
        assert tested and not tested & trained
        trained |= sides.keys() - tested


def test_a_client_that_is_one_person_is_split_as_without_a_group():
    people = np.arange(600) % 12
    grouped, plain = (plan_of(people, people, grouped=flag) for flag in (True, False))
    fields = ["part", "share", "fit"]
    assert (grouped.placements[fields] == plain.placements[fields]).all()
    assert {max(client["people"].values()) for client in grouped.clients} == {1}
    assert all(client["people"] == client["shares"] for client in plain.clients)


def test_with_times_the_people_who_came_last_are_tested():
    people = np.arange(200) % 50
    plan = plan_of(people, people * 0, np.arange(200.0), server_share=0)
    assert set(people[plan.placements["share"] == SHARES.index("test")]) == set(range(40, 50))


def test_people_at_a_held_out_client_too_are_left_out_and_too_many_clients_refused():
    owners = np.arange(240) % 3
    people = np.where(np.arange(240) < 30, np.arange(240) // 3, 100 + np.arange(240))
    plan = plan_of(people, owners, unseen_clients=1, server_share=0)
    rows, (unseen,) = (
        plan.placements,
        (n for n, c in enumerate(plan.clients) if c["role"] == "unseen"),
    )
    assert not {*people[rows["part"] == unseen]} & {*people[rows["fit"]]}
    assert plan.left_out == [
        f"{(rows['part'] < 0).sum()} rows are left out, since they are of people who also train."
    ]
    people = np.arange(240) % 41
    with pytest.raises(InputError, match=r"than people to deal to them \(41\)"):
        plan_of(people, clients=50, server_share=0)
