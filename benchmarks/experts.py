"""DDOME's extensions: generative, mixed, cached and grouped experts, and a changing federation.

python benchmarks/experts.py STAGE... --fashion fashion_mnist.npz --text text_domains.csv.gz \
    --out runs

It is scaled to a few minutes of one core: one seed, images at 14×14, and very small transformers.
Figures are on unseen clients, and those on validation clients choose settings.
"""

import csv
import gzip
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from study import halved, header, megabytes, row, run_stages

import pipelines
from pipelines.data.dataset import Dataset

PER_DOMAIN, UNSEEN, LABELS = 26, 4, 4  # of each domain's clients, about 20 train and 2 validate
DDOME = {"method": "ddome", "rounds": 100, "trial_rounds": 0, "validate_every": 50}
DDOME |= {"checkpoint_every": 100}
SIZES = "mlp-200,mlp-100,mlp-50"
PIECES = 5  # clients from each source of text, of which one stays unseen
TEXT = {"rounds": 40, "steps_per_epoch": 16, "batch_size": 4, "max_tokens": 64}
TEXT |= {"optimizer": "sgd", "learning_rate": 0.4, "gradient_clip": 1}
TEXT |= {"pretrain_steps": 300, "validate_every": 100, "checkpoint_every": 5}
EXPERT, AS_LARGE_AS_ALL = "gpt-1-32", "gpt-2-96"


def domains(given: Any, count: int = 5) -> Path:
    """Each client has four labels, and sees them turned, or turned and inverted. The first five
    domains have the same clients, with or without the sixth."""
    path = given.study.out / f"domains-{count}.npz"
    if not path.exists():
        random, arrays = np.random.default_rng(0), np.load(halved(given.study, given.fashion))
        x, y = arrays["x"], arrays["y"]
        holds = np.array([random.permutation(10) < LABELS for _ in range(6 * PER_DOMAIN)])
        site = np.zeros(len(y), int)
        for label in range(10):
            site[y == label] = random.choice(np.flatnonzero(holds[:, label]), (y == label).sum())
        domain = site // PER_DOMAIN
        for number in range(6):
            turned = np.rot90(x[domain == number], number % 4, (1, 2))
            x[domain == number] = 255 - turned if number >= 4 else turned
        np.savez(path, x=x[domain < count], y=y[domain < count], site=site[domain < count])
    unseen = [str(n) for n in range(count * PER_DOMAIN) if n % PER_DOMAIN < UNSEEN]
    return given.study.data(path, client_column="site", unseen_ids=unseen, validation_clients=10)


def compare(given: Any, variants: dict[str, dict[str, Any]]) -> None:
    header("run", "experts", "validation", "unseen", "MB down in rounds", "MB in all")
    for name, options in variants.items():
        found = given.study.run(domains(given), **DDOME | options)
        down = sum(int(one["bytes_down"]) for one in found["history"][1:])
        scores = (f"{own['accuracy']:.1%}" for own in (found["validation"], found))
        row(name, found["plan"]["experts"], *scores, f"{down / 1e6:.1f}", megabytes([found]))


def mixed(given: Any) -> None:
    budgets = {"expert_models": SIZES, "budgets": "280000,330000,400000"}
    compare(given, {"large": {}, "three sizes": {"expert_models": SIZES}, "budgets": budgets})


def cache(given: Any) -> None:
    compare(given, {"no cache": {}, "cached": {"cached_experts": 1, "cache_rounds": 10}})


def groups(given: Any) -> None:
    flat = {"experts": 64, "anchors": "auto", "rounds": 60}
    compare(given, {"flat": flat, "8 groups": flat | {"groups": 8}})


def scale(given: Any) -> None:
    """Times the rounds of each M in turn, by CPU seconds. Random routing needs no anchors."""
    from pipelines.training.config import RunConfig
    from pipelines.training.setup import set_up
    from tff_algos import runtime
    from tff_algos.templates.method import Cohort

    with runtime.using(runtime.LocalRuntime(1)):
        built, times, sent = {}, {}, {}
        for count in (4, 32):
            options = {"experts": count**2, "groups": count, "top_k": 1, "anchor_share": 0}
            options |= {"method": "ddome", "anchors": "dataset", "pretrain_steps": 0}
            config = RunConfig.of(Dataset(domains(given)), options)
            _, method, store = set_up(config, None, given.study.out / "unused")
            built[count] = method, store, method.initialize()
        for number in range(1, 41):
            for count, (method, store, state) in built.items():
                handles = [*map(method.client_handle, method.sample_cohort(number))]
                with runtime.serving(store, None):
                    started = time.process_time()
                    state, metrics = method.run_round(state, Cohort(handles, [], print))
                times.setdefault(count, []).append(time.process_time() - started)
                built[count] = method, store, state
                sent[count] = (metrics["bytes_down"] + metrics["bytes_up"]) / len(handles)
    header("experts", "groups", "a client's kB a round", "CPU ms a round")
    for count, own in times.items():
        row(count**2, count, f"{sent[count] / 1e3:.0f}", f"{1e3 * statistics.median(own[20:]):.0f}")


def change(given: Any) -> None:
    study, five, six = given.study, domains(given), domains(given, 6)
    first = study.run(five, **DDOME)
    later = {"method": "ddome", "init": str(first["path"])}
    found = {
        "five": first,
        "all six from the start": study.run(six, **DDOME),
        "the sixth added": study.run(six, **later, new_experts=1, rounds=100),
        "another common expert": study.run(five, **later, common_expert="cnn", rounds=0),
    }
    header("run", "the first five", "the sixth", "plan")
    for name, own in found.items():
        each = own["accuracy_by_client"].items()
        halves = ([v for n, v in each if (int(n) >= 5 * PER_DOMAIN) == new] for new in (0, 1))
        row(
            name,
            *(f"{np.mean(half):.1%}" if half else "" for half in halves),
            own["plan"]["reason"],
        )
    _unfamiliar(first["path"], Dataset(six))


def _unfamiliar(run: Path, dataset: Dataset) -> None:
    import tensorflow as tf

    if not (model := run.with_suffix(".model")).exists():
        pipelines.export(run, model)
    loaded = tf.saved_model.load(str(model / "1"))
    header("rows", "unseen clients of the five called unfamiliar", "clients of the sixth")
    is_new = np.array([int(client["id"]) >= 5 * PER_DOMAIN for client in dataset.clients])
    kinds = [n for n in dataset.numbers("unseen") if not is_new[n]], np.flatnonzero(is_new).tolist()
    images = [[dataset.read(number).inputs["inputs"] for number in own] for own in kinds]
    for rows in (20, 100, 1000):
        routes = ([loaded.signatures["route"](inputs=x[:rows]) for x in own] for own in images)
        row(rows, *(f"{sum(not np.any(r['scores']) for r in own)} of {len(own)}" for own in routes))


def sources(given: Any) -> Path:
    """Cuts a third of each source into consecutive pieces. The middle one stays unseen."""
    path = given.study.out / "pieces.csv"
    with gzip.open(given.text, "rt", encoding="utf-8", newline="") as file:
        by_source: dict[str, list[str]] = {}
        for one in csv.DictReader(file):
            by_source.setdefault(one["client"], []).append(one["text"])
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["client", "text"])
        for name, whole in by_source.items():
            texts = whole[::3]
            writer.writerows(
                (f"{name}-{at * PIECES // len(texts)}", t) for at, t in enumerate(texts)
            )
    return given.study.data(
        path,
        task="next_token",
        text="text",
        client_column="client",
        unseen_ids=[f"{name}-{PIECES // 2}" for name in by_source],
        validation_clients=0,
        validation_share=0.05,
    )


def text(given: Any) -> None:
    data = sources(given)
    header("run", "validation", "unseen bits per byte", "MB", "plan")
    for name, options in {
        "DDOME": {"method": "ddome", "model": EXPERT, "trial_rounds": 0},
        "FedAvg, one expert's size": {"method": "fedavg", "model": EXPERT},
    }.items():
        found = _text_row(name, given.study.run(data, **TEXT, **options))
        if "rows_by_expert" in found:
            _draw(found["rows_by_expert"], given.study.out / "experts.png")


def large_text(given: Any) -> None:
    found = given.study.run(sources(given), **TEXT, method="fedavg", model=AS_LARGE_AS_ALL)
    _text_row("FedAvg, all the experts' size", found)


def _text_row(name: str, found: dict[str, Any]) -> dict[str, Any]:
    scores = (f"{own['bits_per_byte']:.3f}" for own in (found["validation"], found))
    row(name, *scores, megabytes([found]), found.get("plan", ""))
    return found


def _draw(rows: dict[str, list[int]], path: Path) -> None:
    from pipelines.reports.charts.canvas import heat_map

    names = sorted(rows, key=lambda name: np.argmax(rows[name]))
    shown = [name.rpartition("-")[0].replace("_", " ") for name in names]
    experts = [*map(str, range(len(rows[names[0]])))]
    axes = heat_map("Where unseen clients are routed (%)", [rows[n] for n in names], shown, experts)
    axes.set(xlabel="expert")
    axes.figure.savefig(path, dpi=110)


if __name__ == "__main__":
    stages = [text, large_text, mixed, cache, groups, scale, change]
    run_stages(__doc__, stages, "fashion", "text")
