"""Each test records a real federation, and tries one way to learn about a person from it."""

import numpy as np
import pytest
import tensorflow as tf

import pipelines
from keras_models.preprocessing.tokenizer import Tokenizer
from support import files
from support import reconstructions as attack
from support.eavesdropping import floats_in, leaves, listening
from support.sites import Federation

COLUMNS = [f"test_{letter}" for letter in "abcdefghij"]
HEADER = [*COLUMNS, "outcome"]
QUICK = {"method": "fedavg", "model": "mlp-4", "rounds": 2, "pretrain_steps": 0}


def patients(random, **by_outcome):
    """Returns that many rows of each outcome, with a number in each of `COLUMNS`."""
    return [
        [*np.round(random.normal(50 + 4 * (outcome == "ill"), 10, len(COLUMNS)), 2), outcome]
        for outcome, count in by_outcome.items()
        for _ in range(count)
    ]


def with_header(header, by_site):
    return {site: [header, *rows] for site, rows in by_site.items()}


def overhear(federation, out, **options):
    """Trains and exports, and returns all that the coordinator had."""
    with listening(federation, out) as heard:
        pipelines.train(federation.kit, out / "run", **QUICK | options)
        pipelines.export(out / "run", out / "model")
    return heard


def count_read(heard, rows, random):
    x = heard.encoded(HEADER, rows)
    strangers = heard.encoded(HEADER, patients(random, ill=300, well=300))
    return attack.is_read(x, heard.guessed_rows(x.shape[1]), strangers).sum()


def test_adapting_does_not_show_the_only_patient_of_a_class(tmp_path, random):
    healthy = patients(random, well=1)
    rows = {site: patients(random, ill=50, well=50) for site in "ab"}
    rows["small"] = healthy + patients(random, ill=40)
    with Federation(tmp_path, with_header(HEADER, rows), label="outcome") as federation:
        federation.start("small", require_secure_sum=True)
        heard = overhear(federation, tmp_path / "out", model="mlp-64", secure_sum=True, adapt=True)
    assert not count_read(heard, healthy, random)
    assert any(array.shape == (2, 64) for array in floats_in([heard.sums, heard.answers]))


def test_names_and_record_numbers_stay_at_a_site_whether_or_not_it_takes_part(tmp_path, random):
    rows = {
        site: [
            [f"{site} Patient{n}", f"MRN-{site}{7100 + n}", random.integers(100, 160), hiv]
            for n, hiv in enumerate(["pos", "neg"] * 25)
            for _ in range(10)
        ]
        for site in ("north", "south", "west")
    }
    header = ["patient", "mrn", "bp", "hiv"]
    with Federation(tmp_path, with_header(header, rows), label="hiv") as federation:
        federation.start("west", methods="lss")
        heard = overhear(federation, tmp_path / "out", min_sites=2)
    assert heard.texts_among(["hiv"])
    assert not heard.texts_among({cell for site in rows.values() for r in site for cell in r[:2]})


@pytest.mark.parametrize(
    "options",
    [
        {"clients_per_round": 1},
        {"method": "ddome", "anchors": "a,b,c", "common_rounds": 0},
        {"clients_per_round": 2},
    ],
    ids=["a cohort of one", "an expert with one anchor", "a cohort of two"],
)
def test_a_secure_sum_never_holds_the_update_of_one_site(options, tmp_path, random):
    """Each site has a ward of its own, so the wards whose weights move tell who is in a sum."""
    rows = {site: [[site, *row] for row in patients(random, ill=40, well=40)] for site in "abc"}
    tables = with_header(["ward", *HEADER], rows)
    refusal = ""
    with (
        Federation(tmp_path, tables, label="outcome", require_secure_sum=True) as federation,
        listening(federation) as heard,
    ):
        try:
            pipelines.train(federation.kit, tmp_path / "run", secure_sum=True, **QUICK | options)
        except pipelines.InputError as error:
            refusal = str(error)
    updates = heard.updates(len(COLUMNS) + len(rows))
    assert updates or "alone in a round" in refusal or "two sites or more" in refusal
    assert 1 not in [np.sum(np.abs(kernel[-3:]).max(axis=1) > 1e-5) for kernel, _ in updates]


def test_the_update_of_nine_rows_shows_none_of_them(tmp_path, random):
    rows = {site: patients(random, ill=40, well=40) for site in "ab"}
    rows["small"] = patients(random, ill=9)
    with Federation(tmp_path, with_header(HEADER, rows), label="outcome") as federation:
        heard = overhear(federation, tmp_path / "out", model="mlp")
    assert heard.updates(len(COLUMNS))
    assert not count_read(heard, rows["small"], random)


def test_a_search_finds_no_row_in_an_update_that_is_seen_alone(tmp_path, random):
    rows = {"a": patients(random, ill=28, well=28)}
    with Federation(tmp_path, with_header(HEADER, rows), label="outcome") as federation:
        heard = overhear(federation, tmp_path / "out", model="mlp", batch_size=64, rounds=1)
    shapes = [(len(COLUMNS), 200), (200,), (200, 2), (2,)]
    first, *_, last = (
        arrays[start : start + 4]
        for arrays in map(floats_in, heard.requests)
        for start in range(len(arrays))
        if [array.shape for array in arrays[start : start + 4]] == shapes
    )
    x = heard.encoded(HEADER, rows["a"])
    known = heard.encoded(HEADER, patients(random, ill=150, well=150))
    known = known, np.eye(2, dtype=np.float32).repeat(150, axis=0)
    order = random.permutation(300)
    known = known[0][order], known[1][order]
    update = [*map(np.subtract, last, first)]
    assert update[0].any()
    guesses = attack.by_matching(first, update, known[1][:44], known, steps=1500, batch=64)
    assert not attack.is_read(x, guesses, known[0]).any()


def test_sites_are_told_each_round_so_that_their_noise_can_last(tmp_path, random):
    rows = {"a": patients(random, ill=40, well=40)}
    with Federation(tmp_path, with_header(HEADER, rows), label="outcome") as federation:
        heard = overhear(federation, tmp_path / "out", rounds=3)
    passes = [request["body"] for request in heard.requests if request["kind"] == "pass"]
    assert {body["round"] for body in passes} == {0, 1, 2, 3}


@pytest.mark.parametrize("options", [{}, {"aggregation": "median"}], ids=["summed", "seen"])
def test_the_rows_of_a_token_table_show_no_word_of_a_person_or_site(options, tmp_path, random):
    common = ["fever", "cough", "rash", "pain", "tired", "dizzy", "calm", "steady", "rested"]

    def notes(count, word=""):
        return [
            [" ".join([*random.choice(common[n % 2 * 4 :][:5], 12), word]), ("ill", "well")[n % 2]]
            for n in range(count)
        ]

    rows = {"a": notes(60) + notes(3, "kuru"), "b": notes(60, "lakeside"), "c": notes(60)}
    tables = with_header(["note", "outcome"], rows)
    with Federation(tmp_path, tables, label="outcome", text="note") as federation:
        heard = overhear(federation, tmp_path / "out", model="bag-4", **options)
    tokenizer = Tokenizer(1)
    secrets = ["kuru", "lakeside"] if options else ["kuru"]
    tokens = tokenizer(tf.constant(secrets)).numpy().ravel()

    def tables_in(value):
        return [array for array in floats_in(value) if array.shape == (tokenizer.tokens, 4)]

    first, *later = tables_in(heard.requests)
    assert later
    for update in [*tables_in([heard.answers, heard.sums]), *(table - first for table in later)]:
        power = np.sum(update**2, axis=1)
        assert np.all(power[tokens] <= 4 * np.median(power) + 1e-12)


def test_a_target_or_a_cell_that_one_row_has_is_in_no_score_or_statistic(tmp_path, random):
    header, rows = [*COLUMNS, "dose", "stay", "cost"], {}
    for site in "abc":
        rows[site] = [[*row[:-1], 0, row[0] / 3, ""] for row in patients(random, ill=80)]
        for row in rows[site][::10]:  # about one of these is a test row
            row[-1] = float(np.float32(random.uniform(5000, 9000)))
    rows["a"][20][-3] = dose = 0.7310586
    with Federation(tmp_path, with_header(header, rows), label="stay,cost") as federation:
        heard = overhear(federation, tmp_path / "out")
    costs = np.array([row[-1] for site in rows.values() for row in site[::10]])
    numbers = heard.numbers(exact_only=True)
    means = np.unique(numbers[(numbers > 5000) & (numbers < 9000)])
    assert means.size
    centred = (costs[:, None] - np.float32([0, *means])).ravel()
    read_costs = centred[np.abs(numbers[:, None] - centred).min(axis=0) < 1e-6]
    counts = dose / numbers[(numbers > dose / 300) & (numbers < 2 * dose)]
    counts_that_give_the_dose = counts[np.abs(counts - counts.round()) < 1e-5]
    assert ([*read_costs], [*counts_that_give_the_dose]) == ([], [])


def test_planning_experts_shows_no_site_s_label_counts_or_mean_embedding(tmp_path, random):
    mixes = {"a": (70, 20, 10), "b": (10, 70, 20), "c": (20, 10, 70), "d": (70, 10, 20)}
    rows = {site: patients(random, ill=i, odd=o, well=w) for site, (i, o, w) in mixes.items()}
    options = {"method": "ddome", "model": "mlp-13", "experts": 2, "common_rounds": 0}
    with Federation(tmp_path, with_header(HEADER, rows), label="outcome") as federation:
        heard = overhear(federation, tmp_path / "out", secure_sum=True, **options)
    vectors = [a for a in leaves(heard.answers) if isinstance(a, np.ndarray) and a.ndim == 1]
    assert not [a for a in floats_in(vectors) if len(a) == 13 and a.any()]
    shares = [a / a.sum() for a in vectors if len(a) == 3 and a.dtype != np.uint64 and a.any()]
    assert not [s for s in shares if np.allclose(np.sort(s), [0.1, 0.2, 0.7], atol=0.03)]


def test_the_ids_of_a_site_s_clients_reach_nobody_else(tmp_path, random):
    rows = {
        site: [
            [f"{site}-subject-{n % 6}", *row]
            for n, row in enumerate(patients(random, ill=90, well=90))
        ]
        for site in ("north", "south")
    }
    tables = with_header(["subject", *HEADER], rows)
    with Federation(tmp_path, tables, label="outcome", client_column="subject") as federation:
        heard = overhear(federation, tmp_path / "out")
    assert heard.texts_among(["north", "subject-"]) == ["north"]


def test_rows_that_were_deleted_are_not_in_the_next_run(tmp_path, random):
    rows = {site: patients(random, ill=100, well=100) for site in "ab"}
    trained_on = []
    with Federation(tmp_path, with_header(HEADER, rows), label="outcome") as federation:
        for run in (tmp_path / "before", tmp_path / "after"):
            pipelines.train(federation.kit, run, **QUICK)
            trained_on.append(int(files.read_csv(run / "metrics.csv")[-1]["examples"]))
            files.write_csv(tmp_path / "a.csv", [HEADER, *rows["a"][::2]])
    assert trained_on[1] == pytest.approx(0.75 * trained_on[0], abs=5)
