import io
import json
import re
import runpy
import shlex
import shutil
import zipfile

import numpy as np
import pytest

from keras_models.tasks import registry
from pipelines.cli.main import main
from pipelines.cli.parser import parse
from pipelines.orchestration.pipeline import PipelineFile
from support import processes, serving

DOCS = processes.ROOT / "docs"
PAGES = [processes.ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("&& ", "\n").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def made_up_heart_archive(url):
    """Has the layout of UCI's archive. The disease follows the heart rate and the ST depression."""
    random, content = np.random.default_rng(0), io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in ("cleveland", "hungarian", "switzerland", "va"):
            rows = [
                f"{random.integers(30, 75)},{at % 2},{1 + at % 4}.0,{random.integers(100, 170)},?,"
                f"0,{at % 3},{random.normal(110 if grade else 160, 10):.0f},{at % 2},"
                f"{random.normal(2 if grade else 0.5, 0.4):.1f},{1 + at % 3},{at % 4},7,{grade}\n"
                for at, grade in enumerate(random.choice([0, 0, 0, 0, 1, 2, 3, 4], 100))
            ]
            archive.writestr(f"processed.{name}.data", "".join(rows))
    return io.BytesIO(content.getvalue())


def test_the_tutorial_ends_with_the_answer_that_it_promises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = DOCS / "tutorial.md"
    with monkeypatch.context() as offline:
        offline.setattr("urllib.request.urlopen", made_up_heart_archive)
        exec(*blocks(page, "python"), {})
    *steps, serve, (_, address, _, body) = commands(page)
    assert [main(words[1:]) for words in steps] == [0] * len(steps)
    settings = parse(serve[1:])[1]
    with serving.serving(tmp_path / settings["model"], model_name=settings["model_name"]) as client:
        _, answer = client.ask(address.partition(":8501")[2], json.loads(body))
    assert f"`label` is `{answer['predictions'][0]['label']}`" in page.read_text()


def test_the_method_with_state_and_the_task_of_the_guide_train_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "TASKS", {**registry.TASKS})
    names = {"__name__": "__main__"}
    for code in blocks(DOCS / "extending.md", "python"):
        if "HalfwayOptions" not in code:
            exec(code, names)
    del registry.METRICS["poisson_loss"]
    assert names["summary"]["poisson_loss"] < names["summary"]["trivial"]["poisson_loss"] / 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for words in commands(page):
        if words[:1] == ["fedweave"] and not re.search(r"\[|NAME|--help", " ".join(words)):
            parse(words[1:])
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_is_up_to_date():
    made = runpy.run_path(DOCS / "make_reference.py")
    assert made["PAGE"].read_text() == "\n".join(made["lines"]()), "run docs/make_reference.py"


@pytest.mark.parametrize("name", ["ddome", "takfl", "lss", "pfedmoe"])
def test_each_papers_setting_is_a_valid_pipeline(name, tmp_path):
    (tmp_path / "cifar100.npz").touch()
    file = shutil.copy(processes.ROOT / "examples" / "papers" / f"{name}.toml", tmp_path)
    pipeline = PipelineFile(tmp_path / file)
    pipeline.check_training()
    assert pipeline.tables["train"]["method"] == name
