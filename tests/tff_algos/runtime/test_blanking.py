"""What a site does to an update, tried with the reconstructions on a network in NumPy."""

import numpy as np
import pytest

from support import reconstructions as attack
from tff_algos.runtime.backends.sites.blanking import blanked

COLUMNS = 16


def rows_of(count, random, columns=COLUMNS):
    x = np.float32(random.standard_normal((count, columns)))
    return x, np.eye(2, dtype=np.float32)[np.int32(x[:, 0] + random.standard_normal(count) > 0)]


def sent(update, x, people=None, **options):
    people = np.arange(len(x)) if people is None else people
    return blanked(update, [x], people, **{"alone": True} | options)


def are_equal(first, second):
    return all(map(np.array_equal, first, second))


def test_gradient_matching_reads_most_people_from_a_plain_update_and_none_from_a_sent_one(random):
    (x, y), known = rows_of(24, random), rows_of(300, random)
    model = attack.new_model([COLUMNS, 200, 2], random)
    update = attack.update_of(model, x, y)
    assert attack.is_read(x, attack.by_matching(model, update, y, known), known[0]).sum() > 12
    noisy = sent(update, x)
    assert np.array_equal(noisy[1], update[1])
    for level in (0, 1, 2):
        guesses = attack.by_matching(model, noisy, y, known, level)
        assert not attack.is_read(x, guesses, known[0]).any()


def test_the_low_rank_of_a_few_rows_shows_them_only_in_a_plain_update(random):
    (x, y), (strangers, _) = rows_of(8, random), rows_of(300, random)
    update = attack.update_of(attack.new_model([COLUMNS, 200, 2], random), x, y)
    assert attack.is_read(x, attack.by_sparsity(*update[:2], 8), strangers).any()
    assert not attack.is_read(x, attack.by_sparsity(*sent(update, x)[:2], 8), strangers).any()


@pytest.mark.parametrize("people, used, level", [(40, None, 3), (500, None, 1), (2500, 64, 3)])
def test_noise_follows_the_people_per_unit_and_repeats_only_for_an_equal_update(
    people, used, level, random
):
    x, y = rows_of(people, random)
    update = attack.update_of(attack.new_model([COLUMNS, 200, 2], random), x, y)
    noise = sent(update, x, max_people=used)[0] - update[0]
    assert np.linalg.norm(noise) / np.linalg.norm(update[0]) == pytest.approx(level, rel=0.05)
    assert np.array_equal(sent(update, x, max_people=used)[0] - update[0], noise)
    update[0][0, 0] += 1e-6
    another = sent(update, x, max_people=used, name="another")[0] - update[0]
    assert abs(np.corrcoef(another.ravel(), noise.ravel())[0, 1]) < 0.1


def test_noise_neither_averages_out_over_rounds_nor_cancels_between_them(random):
    x, y = rows_of(500, random)
    update, noises = attack.update_of(attack.new_model([COLUMNS, 200, 2], random), x, y), []
    for number in range(128):
        update[0][0, 0] += 1e-6
        noises.append(sent(update, x, round_number=number)[0] - update[0])
    first, second = np.split(np.array(noises) / np.std(noises), 2)
    assert np.mean([first, second], axis=(0, 1)).std() > 0.55  # new noise alone would leave 0.09
    assert np.std(first[1] - first[0]) > 0.75
    assert np.std(first.mean(axis=0) - second.mean(axis=0)) > 0.38


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 7, 50])
@pytest.mark.parametrize("hidden, people", [([], 40), ([8], 200), ([32], 320)])
def test_an_update_of_a_narrow_model_or_of_many_people_is_untouched(
    columns, hidden, people, random
):
    for _ in range(10):
        x, y = rows_of(people, random, columns)
        update = attack.update_of(attack.new_model([columns, *hidden, 2], random), x, y)
        assert are_equal(sent(update, x), update)


@pytest.mark.parametrize("visits", [1, 6])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_unit_that_one_person_activates_is_zeroed_among_any_number(visits, is_stacked, random):
    x, y = rows_of(3000, random)
    people = random.permutation(3000) // visits
    x[people == 0] = 1.5 + 0.05 * random.standard_normal((visits, COLUMNS))
    model = attack.new_model([COLUMNS, 20, 2], random)
    model[0][:, 3], model[1][3] = 1 / COLUMNS, -1.3
    update = attack.update_of(model, x, y)
    assert attack.is_read(x[people == 0], attack.by_ratios(*update[:2]), x[people > 0]).all()

    notes, given = [], [array[None] if is_stacked else array for array in update]
    kernel = sent(given, x, people, alone=False, say=notes.append)[0].reshape(COLUMNS, 20)
    assert np.array_equal(kernel, update[0] * (np.arange(20) != 3))
    assert notes == ["zeroes the units of an update that would show a person's row"]


def test_a_row_that_five_people_share_is_not_zeroed(random):
    x, _ = rows_of(500, random)
    x[:5] = x[0]
    assert sent([x[:1].T], x)[0].any()
    assert not sent([x[:1].T], x, np.arange(500) // 2)[0].any()


@pytest.mark.parametrize("hidden", [[], [200], [64, 64]])
def test_an_update_that_is_mostly_one_person_becomes_zeros(hidden, random):
    x, y = rows_of(65, random)
    model = attack.new_model([COLUMNS, *hidden, 2], random)
    parts = attack.update_of(model, x[1:], y[1:]), attack.update_of(model, x[:1], y[:1])
    assert not any(map(np.any, sent([a / 4 + b for a, b in zip(*parts, strict=True)], x)))


def test_noise_covers_a_deeper_unit_that_one_person_activates(random):
    x, y = rows_of(100, random)
    model = attack.new_model([COLUMNS, 64, 64, 2], random)
    features = attack.errors(model, x, y)[0][1]
    model[3][0] = -np.sort(features @ model[2][:, 0])[-2:].mean()
    update = attack.update_of(model, x, y, batch=100)

    def count_read(update):
        guesses = attack.by_inversion(attack.by_ratios(*update[2:4]), *model[:2])
        return attack.is_read(x, guesses, rows_of(300, random)[0]).sum()

    assert count_read(update) and not count_read(sent(update, x))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_table_of_tokens_is_zeroed_only_if_the_site_is_alone(is_packed, random):
    ids = random.choice(np.arange(1, 500, 7), (600, 10)).astype(np.int32)
    table = np.float32(1e-4 * random.standard_normal((500, 8)))  # as weight decay moves it
    table[np.unique(ids)] += random.standard_normal(8)
    update = [table, table.T, np.float32(random.standard_normal((600, 2)))]
    x = np.float32(np.hstack([ids / 2**15, rows_of(600, random)[0]])) if is_packed else ids
    assert [array.any() for array in sent(update, x)] == [False, False, True]
    assert all(map(np.any, sent(update, x, alone=False)))
