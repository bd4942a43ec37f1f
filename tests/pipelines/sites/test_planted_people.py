"""People with values of their own are planted at small and large sites. Whatever the method, the
coordinator finds none of those values, and works out nobody's row."""

import contextlib
import json
import types

import numpy as np
import pytest

import pipelines
from pipelines.options.registry import METHODS, POOLED, load_method
from pipelines.sites.site_rows import SiteRows
from support import files
from support import reconstructions as attack
from support.eavesdropping import listening
from support.plain_updates import plain_updates
from support.sites import Federation
from tff_algos.runtime.backends.sites import hiding

NUMBERS = [f"test_{letter}" for letter in "abcdefgh"]
HEADER = ["patient", *NUMBERS, "dose", "ward", "outcome"]
PEOPLE = {"large": 130, "medium": 100, "small": 14}
VISITS, PLANTED = 6, 4  # of each planted person, and how many each site has
TINY = {"model": "mlp-16", "rounds": 2}


def person(random, name, outcome, visits=1):
    usual = random.normal(50 + 4 * (outcome == "ill"), 10, len(NUMBERS))
    ward = random.choice(["east", "west"])
    return [
        [name, *np.round(usual + random.normal(0, 0.3, len(usual)), 3), 0, ward, outcome]
        for _ in range(visits)
    ]


def population(random, site, count, most_visits=1):
    return [
        row
        for n in range(count)
        for row in person(random, f"{site} Doe{n}", ("ill", "well")[n % 2], 1 + n % most_visits)
    ]


def planted_sites(secret_seed):
    """Returns each site's table, and the planted texts and numbers. Only those follow the seed."""
    random, secrets = np.random.default_rng(0), np.random.default_rng(secret_seed)
    tables, texts, numbers = {}, [], []
    for site, count in PEOPLE.items():
        planted = [person(random, f"{site} Roe{n}", "ill", VISITS) for n in range(PLANTED)]
        extreme, dose = np.float32(secrets.uniform([7000, 300], [9000, 400])).tolist()
        ward, disease = (f"{word}{secrets.integers(10**8, 10**9)}" for word in ("cell", "pox"))
        for rows, column, value in zip(
            planted, (1, -3, -2, -1), (extreme, dose, ward, disease), strict=True
        ):
            for row in rows:
                row[column] = value
        rows = population(random, site, count, 3) + [row for rows in planted for row in rows]
        tables[site] = [HEADER, *rows]
        texts += [ward, disease, f"{site} Roe", f"{site} Doe"]
        numbers += [extreme, dose]
    return tables, texts, numbers


@contextlib.contextmanager
def federation_of(folder, secret_seed=1, **options):
    tables, texts, numbers = planted_sites(secret_seed)
    folder.mkdir(exist_ok=True)
    with Federation(folder, tables, label="outcome", **options) as network:
        yield types.SimpleNamespace(network=network, tables=tables, texts=texts, numbers=numbers)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    with federation_of(tmp_path_factory.mktemp("planted")) as federation:
        yield federation


def leaks(sites, out, method, **options):
    """Trains, exports and reports, and returns what the coordinator can find, by kind."""
    known = load_method(method).options_class.__dataclass_fields__
    # With fewer strangers than guesses, of which FedMix gives 1,600, some guess hits by chance.
    strangers = population(np.random.default_rng(2), "public", 4000)
    out.mkdir(exist_ok=True)
    if "architectures" in known:
        options["architectures"] = TINY["model"]
    if "prototypes" in known:
        public = [row[1:-1] for row in [HEADER, *strangers[:40]]]
        options["public_data"] = files.write_csv(out / "public.csv", public)
        options |= {"prototypes": TINY["model"], "distill_epochs": 1}
    with listening(sites.network, out) as heard:
        pipelines.train(sites.network.kit, out / "run", method=method, **TINY | options)
        if "architectures" not in known and method == "fedavg":
            pipelines.export(out / "run", out / "model")
    rows = [row for _, *rows in sites.tables.values() for row in rows]
    x = heard.encoded(HEADER, rows)
    assert heard.sums and heard.texts_among(["test_a"])
    is_read = attack.is_read(x, heard.guessed_rows(x.shape[1]), heard.encoded(HEADER, strangers))
    found = {
        "texts": heard.texts_among(sites.texts),
        "numbers": heard.numbers_among(sites.numbers),
        "rows": sorted({rows[index][0] for index in np.flatnonzero(is_read)}),
    }
    return {kind: values for kind, values in found.items() if values}


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {POOLED}))
def test_no_method_shows_a_planted_value_or_a_row(method, sites, tmp_path):
    assert not leaks(sites, tmp_path, method)


def test_nothing_that_the_coordinator_ends_with_depends_on_the_planted_values(sites, tmp_path):
    def outcome(sites, out):
        assert not leaks(sites, out, "fedavg", adapt=True)
        summary = json.loads((out / "run" / "summary.json").read_text())
        (manifest,) = (
            json.loads(path.read_text()) for path in out.glob("model/*/**/manifest.json")
        )
        scores = [summary[key] for key in ("weights_sha256", "protocols", "adaptation")]
        return scores, manifest["features"], manifest["classes"]

    expected = outcome(sites, tmp_path / "first")
    with federation_of(tmp_path / "others", secret_seed=2) as others:
        assert outcome(others, tmp_path / "second") == expected


def test_rows_are_found_if_sites_show_plain_updates_of_unscreened_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(hiding, "MIN_PEOPLE_ALONE", 1)
    monkeypatch.setitem(SiteRows.__init__.__kwdefaults__, "is_screened", False)
    with plain_updates(), federation_of(tmp_path / "sites") as sites:
        assert "rows" in leaks(sites, tmp_path / "out", "fedavg", model="mlp", aggregation="median")


def test_values_are_found_if_visits_count_as_people(tmp_path):
    with federation_of(tmp_path / "sites", group_column="row", categorical="patient") as sites:
        assert "texts" in leaks(sites, tmp_path / "out", "fedavg")
