import shutil

import pytest
from playwright.sync_api import sync_playwright

import pipelines
from support import files

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
NASTY = "<img id=x src=x>$\\frac$"


def test_each_method_gets_its_own_pictures(routed_run, personal_run, tmp_path):
    routed, personal = (
        pipelines.report(shutil.copytree(run, tmp_path / name)).read_text()
        for name, run in (("routed", routed_run), ("personal", personal_run))
    )
    assert "ordinary clients&#x27; choices" in routed and "label skew" in routed
    assert "Its private expert has the rest" in personal and "clients&#x27; choices" not in personal


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_fits_a_phone_fetches_nothing_and_keeps_names_as_text(tmp_path):
    header, *rows = files.clinic_rows(240)
    rows = [[NASTY + row[0], *row[1:4], NASTY + row[4]] for row in rows]
    file = files.write_csv(tmp_path / "in.csv", [header, *rows])
    data = pipelines.partition(file, tmp_path / "data", label="outcome", client_column="clinic")
    variant = {"method": "fedavg", "model": "mlp-4", "rounds": 2, "pretrain_steps": 0}
    pipelines.compare(data, tmp_path / NASTY, variants={NASTY: variant}, seeds=1)
    address = pipelines.report(tmp_path / NASTY).as_uri()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(
            viewport={"width": 360, "height": 740}, is_mobile=True, offline=True
        )
        asked, complaints = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", complaints.append)
        page.goto(address)
        assert (len(asked), complaints) == (1, [])
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        drawn = page.evaluate("[...document.images].map(element => element.naturalWidth > 0)")
        assert drawn == [True] * 11
        assert page.title() == f"Comparison {NASTY}" and page.inner_text("td") == NASTY
        assert page.query_selector("#x") is None
        first_screen = "[...document.querySelectorAll('dl div')]"
        first_screen += ".filter(element => element.getBoundingClientRect().bottom < innerHeight)"
        asked = page.evaluate(f"{first_screen}.map(element => element.firstChild.textContent)")
        assert asked == ["What to ship for new clients", "How good it is", "Worst client"]
