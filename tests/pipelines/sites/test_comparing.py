"""Sites compare their columns before the first round, and a run says whom it leaves out."""

import numpy as np
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.data.dataset import Dataset
from pipelines.sites import site_rows
from pipelines.sites.paths import open_dataset
from support import files
from support.sites import SMALL, Federation
from tff_algos.runtime.backends.sites import wire

HEADER = ["age", "creatinine", "sex", "aki"]


def site(seed, rows=90, unit=1, sexes="MF", codes=(0, 1), ages=(30, 85)):
    random = np.random.default_rng(seed)
    level = random.lognormal(0, 0.3, rows)
    ill = level + random.normal(0, 0.2, rows) > 1
    cells = zip(
        random.integers(*ages, rows), level * unit, random.choice([*sexes], rows), ill, strict=True
    )
    return [HEADER, *([int(a), f"{c:.3g}", str(s), codes[int(y)]] for a, c, s, y in cells)]


def federation(folder, south, **options):
    rows = {"east": site(0), "north": site(1), "south": south}
    return Federation(folder, rows, label="aki", **options)


def agree(sites, **options):
    return open_dataset(sites.kit, {"method": "fedavg", **options})


@pytest.mark.parametrize(
    ("south", "message"),
    [
        (
            {"unit": 88.4, "sexes": ["Male", "Female"]},
            "'creatinine' in another unit.*'sex' in another coding",
        ),
        ({"codes": (1, 2)}, "only it has '2', and it lacks '0'.*--rename_labels 1=0,2=1"),
        ({"unit": 88.4, "rows": 22}, "'creatinine' in another unit or coding"),
    ],
)
def test_a_site_in_another_unit_or_coding_stops_the_run_on_both_sides(
    south, message, tmp_path, caplog
):
    with federation(tmp_path, site(2, **south)) as sites:
        with pytest.raises(pipelines.InputError, match=f"^south seems to have .*{message}"):
            pipelines.train(sites.kit, tmp_path / "run", method="fedavg", **SMALL)
        assert "The run has stopped. south seems to have" in caplog.text
        assert not (tmp_path / "run").exists()
        sites.start("south", may_differ="creatinine,sex,aki")
        assert len(agree(sites).sites) == 3


def test_sites_that_hide_their_terms_tell_no_outline_and_still_notice(tmp_path):
    with federation(tmp_path, site(2, unit=88.4), require_secure_sum=True) as sites:
        with pytest.raises(pipelines.InputError, match=r"^south seems to have 'creatinine'"):
            agree(sites)
        told = [wire.decode(answer)["answer"] for _, answer in sites.answers]
    assert [a["outline"] for a in told if isinstance(a, dict) and "outline" in a] == [None] * 3


def test_children_are_no_conflict_and_inspect_shows_the_table(tmp_path, capsys):
    with federation(tmp_path, site(2, ages=(2, 14))) as sites:
        assert len(agree(sites).sites) == 3
        files.write_csv(tmp_path / "south.csv", site(2, unit=88.4, codes=(0, 0)))
        told = pipelines.inspect(sites.kit)
        assert main(["inspect", str(sites.kit)]) == 0
    sizes = {name: cell["typical_size"] for name, cell in told["columns"][1]["sites"].items()}
    assert sizes == pytest.approx({"east": 1, "north": 1, "south": 88}, rel=0.15)
    shown = capsys.readouterr().out
    assert "Absent classes: '1' at south." in shown and "A run would stop. south" in shown


def test_a_label_that_no_row_of_a_site_lists_is_a_no_there(tmp_path):
    lists = {"east": ("cough", "gout;cough"), "south": ("", "cough")}
    rows = {name: site(n, codes=codes) for n, (name, codes) in enumerate(lists.items())}
    with Federation(tmp_path, rows, label="aki", task="multilabel") as sites:
        schema = site_rows.Schema(*agree(sites).manifest["schema"])
    south = site_rows.SiteRows(Dataset(tmp_path / "south" / "data" / "0"), schema)
    assert schema.outputs == ["cough", "gout"]
    assert south.read_party("train", "main").labels[:, 1].tolist() == [0] * len(
        south.read(0, "main").rows
    )


def test_a_run_names_the_sites_and_classes_that_it_lacks_and_can_be_continued(tmp_path):
    rows = {name: site(n) for n, name in enumerate(("east", "north"))}
    for table in rows.values():
        for row in table[1:5]:
            row[-1] = "rare"
    rows["south"] = [row[1:] for row in site(2)]
    with Federation(tmp_path, rows, label="aki") as sites:
        summary = pipelines.train(sites.kit, tmp_path / "run", method="fedavg", **SMALL)
        absent, rare = summary["left_out"]
        assert absent == "The site south is left out: it lacks the column 'age'."
        assert "That affects 8 rows in all" in rare
        card = (
            pipelines.export(tmp_path / "run", tmp_path / "a") / "assets.extra/model_card.md"
        ).read_text()
        assert "A site is left out" in card and rare in card and "south" not in card

        for name in ("east", "north"):  # next month there is a class that sorts first
            table = site(len(name), 120, sexes="MFFX")
            files.write_csv(
                tmp_path / f"{name}.csv", [*table[:100], *([*row[:3], -1] for row in table[100:])]
            )
        later = {**SMALL, "init": tmp_path / "run", "learning_rate": 1e-9}
        summary = pipelines.train(sites.kit, tmp_path / "later", method="fedavg", **later)
        assert [*summary["recall_by_class"]] == ["0", "1", "-1"]
        assert pipelines.bless(pipelines.export(tmp_path / "later", tmp_path / "b"), sites.kit)[
            "checks"
        ]


def test_a_run_resumes_on_the_split_that_it_began_with(tmp_path, monkeypatch):
    with federation(tmp_path, site(2)) as sites:
        pipelines.train(sites.kit, tmp_path / "run", method="fedavg", **SMALL)
        before = agree(sites).sites
        monkeypatch.setattr("pipelines.data.splitting.keys.of_labels", lambda _, y: np.uint64(y))
        for name in sites.rows:  # as after an upgrade to a release that deals rows in another way
            sites.start(name)
        assert pipelines.train(sites.kit, tmp_path / "run", resume=True, rounds=3)["rounds"] == 3
        assert not {*agree(sites).sites.values()} & {*before.values()}
        files.write_csv(tmp_path / "south.csv", site(3))
        sites.start("south")
    assert [path.name for path in (tmp_path / "south" / "data").iterdir()] == ["0"]


def test_the_servers_file_may_fill_a_column_that_is_empty_at_every_site(tmp_path):
    rows = {
        name: [HEADER, *([a, "", s, y] for a, _, s, y in site(n)[1:])]
        for n, name in enumerate("ab")
    }
    with Federation(tmp_path, rows, label="aki") as sites:
        dataset = agree(sites, server_data=files.write_csv(tmp_path / "server.csv", site(3)))
    assert sum(pool["examples"] for pool in dataset.pools.values()) == 90
