"""Each method in a small copy of its paper's setting, beside baselines that are tuned as much.

    python benchmarks/papers.py STAGE... --data FOLDER --out runs

FOLDER holds cifar10_small.npz, cifar100_small.npz, ag_news_7600.csv, uci_har.csv.gz and
office_caltech10_64.npz. Each method tries three values of one rate on the validation data of a
partition of its own. Its best then runs on three other partitions.
"""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from study import (
    SEEDS,
    TUNING_SEED,
    Study,
    halved,
    header,
    mean,
    megabytes,
    row,
    run_stages,
    with_interval,
)

from pipelines import InputError

Options = dict[str, Any]
Runs = list[dict[str, Any]]
RARELY = {"checkpoint_every": 1000, "validate_every": 1000}  # neither changes the last round
_SILO_PHOTOS = 150


@dataclasses.dataclass(frozen=True)
class Setting:
    study: Study
    split: Callable[[int], Path]  # makes the partition for a seed
    shared: Options

    def run(self, options: Options, seed: int) -> dict[str, Any]:
        return self.study.run(self.split(seed), seed=seed, **RARELY | self.shared | options)

    def runs(self, options: Options) -> Runs:
        return [self.run(options, seed) for seed in SEEDS]

    def tuned(self, options: Options, rates: tuple[float, ...], name: str = "learning_rate") -> Any:
        def validated(tried: Options) -> float:
            try:
                return self.run(tried, TUNING_SEED)["validation"]["accuracy"]
            except InputError as error:
                if "diverged" not in str(error):
                    raise
                return 0.0

        return max((options | {name: rate} for rate in rates), key=validated)

    def print(self, rows: Mapping[str, Options], **columns: Callable[[Options], str]) -> None:
        """Each row's difference from the first is paired by partition."""
        header("method", "rate", *columns, "accuracy", "less the first row", "CPU s", "MB")
        first = [one["accuracy"] for one in self.runs(next(iter(rows.values())))]
        for index, (title, options) in enumerate(rows.items()):
            found = self.runs(options)
            own = [one["accuracy"] for one in found]
            row(
                title,
                f"{options.get('distill_learning_rate', options.get('learning_rate')):g}",
                *(column(options) for column in columns.values()),
                mean(own),
                with_interval([*np.subtract(own, first)], "+") if index else "",
                f"{statistics.fmean(one['cpu_seconds'] for one in found):.0f}",
                megabytes(found),
            )


def ddome_rows(setting: Setting, **published: Any) -> dict[str, Options]:
    methods = {
        "DDOME": {"method": "ddome"},
        "DDOME, `--preset paper`": {"method": "ddome", "preset": "paper", **published},
        "FedAvg": {"method": "fedavg"},
        "FedProx": {"method": "fedprox"},
        "SCAFFOLD": {"method": "scaffold"},
        "FedMix": {"method": "fedmix", "experts": 2},
    }
    return {title: setting.tuned(own, (0.01, 0.03, 0.1)) for title, own in methods.items()}


def ddome(given: Any) -> None:
    def split(seed: int) -> Path:
        clients = {"clients": 50, "unseen_clients": 20, "validation_clients": 10, "anchors": 5}
        file = given.data / "cifar10_small.npz"
        return given.study.data(file, scheme="labels:4", seed=seed, **clients)

    # At a constant rate, the last round's accuracy swings by ten points with its cohort's labels.
    setting = Setting(given.study, split, {"model": "cnn", "rounds": 300, "schedule": "cosine"})
    rows = ddome_rows(setting)
    fixed = rows["DDOME"] | {"anchors": "cluster", "top_k": 2}
    rows |= {f"{m} experts, K = 2": fixed | {"experts": m} for m in (2, 5, 10)}
    rows["10, `--balance 0.1`"] = fixed | {"experts": 10, "balance": 0.1}
    rows |= {f"{name}, `--adapt`": rows[name] | {"adapt": True} for name in ("DDOME", "SCAFFOLD")}
    setting.print(rows)


def news(given: Any) -> None:
    def split(seed: int) -> Path:
        clients = {"clients": 40, "unseen_clients": 12, "validation_clients": 6, "anchors": 4}
        file = given.data / "ag_news_7600.csv"
        return given.study.data(file, text="title,text", scheme="labels:2", seed=seed, **clients)

    shared = {"model": "bert-tiny+lora", "max_tokens": 24, "optimizer": "sgd", "rounds": 20}
    setting = Setting(given.study, split, shared | {"steps_per_epoch": 2})
    setting.print(ddome_rows(setting, expert_start="warm"))  # frozen layers can't start random


def takfl_setting(given: Any, alpha: float) -> Setting:
    def split(seed: int) -> Path:
        tiers = {"clients": 31, "client_shares": "20:8:3", "data_shares": "1:3:6"}
        held_out = {"unseen_clients": 0, "validation_clients": 0}
        file = halved(given.study, given.data / "cifar10_small.npz", test_split=True)
        return given.study.data(file, scheme=f"dirichlet:{alpha}", seed=seed, **tiers, **held_out)

    prototypes = "small=mlp-8:1:0.2", "medium=cnn-16-32-64:1:0.4", "large=cnn-32-64-128:1:0.7"
    shared = {"prototypes": prototypes, "public_data": given.data / "cifar100_small.npz"}
    training = {"rounds": 20, "local_epochs": 3, "optimizer": "adam", "learning_rate": 0.003}
    return Setting(given.study, split, shared | training | {"pretrain_steps": 0})


def takfl_rows(given: Any) -> dict[str, Options]:
    """Tunes at Dirichlet 0.3."""
    setting = takfl_setting(given, 0.3)

    def tuned(**options: Any) -> Options:
        rates = 0.001, 0.003, 0.01
        return setting.tuned({"distill_epochs": 2, **options}, rates, "distill_learning_rate")

    takfl = tuned(method="takfl")
    rounds = setting.run(takfl, TUNING_SEED)["history"][1:]
    columns = [name for name in rounds[0] if name.startswith("lambda_")]
    lambdas = [round(statistics.fmean(float(one[name]) for one in rounds), 3) for name in columns]
    alone = setting.tuned({"method": "takfl", "distill_epochs": 0}, (0.001, 0.003, 0.01))
    return {
        "TAKFL": takfl,
        "FedDF": tuned(method="feddf"),
        "FedDF with TAKFL's mean λ": tuned(method="feddf", lambdas=lambdas),
        "FedET": tuned(method="fedet"),
        "FedAvg per prototype": alone,
    }


def print_takfl(setting: Setting, rows: dict[str, Options]) -> None:
    def of_size(name: str) -> Callable[[Options], str]:
        return lambda own: mean(one["accuracy_by_prototype"][name] for one in setting.runs(own))

    setting.print(rows, **{name: of_size(name) for name in ("small", "medium", "large")})


def takfl(given: Any) -> None:
    rows = takfl_rows(given)
    changes = {
        "`--distill_scale full`": {"distill_scale": "full"},
        "no self-regularisation": {"self_weight": 0},
        "TIES": {"rule": "ties"},
        "DARE": {"rule": "dare"},
        "AdaMerging": {"lambdas": "adamerging"},
        "AE-KD": {"teachers": "aekd"},
        "AMTML-KD": {"teachers": "amtml"},
    }
    rows |= {f"TAKFL, {title}": rows["TAKFL"] | own for title, own in changes.items()}
    print_takfl(takfl_setting(given, 0.3), rows)


def takfl_skewed(given: Any) -> None:
    print_takfl(takfl_setting(given, 0.1), takfl_rows(given))


def takfl_people(given: Any) -> None:
    """Real clients, with the default prototypes and the dataset's own public share."""

    def split(seed: int) -> Path:
        columns = {"client_column": "subject", "label": "activity"}
        return given.study.data(given.data / "uci_har.csv.gz", seed=seed, **columns)

    setting = Setting(given.study, split, {"rounds": 15})
    methods = {
        f"{name}, `{scale}`": {"method": name.lower(), "distill_scale": scale}
        for name in ("TAKFL", "FedDF")
        for scale in ("search", "full")
    }
    rates = (0.0003, 0.001, 0.003), "distill_learning_rate"
    rows = {title: setting.tuned(own, *rates) for title, own in methods.items()}
    rows["FedET"] = setting.tuned({"method": "fedet"}, *rates)
    alone = setting.tuned({"method": "takfl", "distill_epochs": 0}, (0.01, 0.03, 0.1))
    print_takfl(setting, rows | {"FedAvg per prototype": alone})


def silos(given: Any, seed: int) -> Path:
    """Each source trains on 40 photos, validates on 20 and is tested on 90."""
    path = given.study.out / f"silos-{seed}.npz"
    if not path.exists():
        arrays = dict(np.load(given.data / "office_caltech10_64.npz"))
        order = np.random.default_rng(seed).permutation(len(arrays["y"]))
        sources = arrays["client"][order]
        rows = np.concatenate([order[sources == one][:_SILO_PHOTOS] for one in np.unique(sources)])
        np.savez(path, **{name: arrays[name][rows] for name in ("x", "y", "client")})
    held_out = {"unseen_clients": 0, "validation_clients": 0, "server_share": 0}
    shares = {"test_share": 0.6, "validation_share": 1 / 3}
    return given.study.data(path, client_column="client", seed=seed, **held_out, **shares)


def print_silos(given: Any, model: str, rates: tuple[float, ...], **methods: Options) -> None:
    training = {"rounds": 3, "local_epochs": 2, "batch_size": 20, "optimizer": "adam"}
    shared = {"model": model, **training, "validate_every": 1, "test_by_round": True}
    setting = Setting(given.study, lambda seed: silos(given, seed), shared)

    def first_round(options: Options) -> str:
        if options["method"] == "fedbn":  # it has no shared model to score by round
            return mean(one["accuracy"] for one in setting.runs(options | {"rounds": 1}))
        return mean(one["history"][1]["global_test_accuracy"] for one in setting.runs(options))

    rows = {title: setting.tuned(options, rates) for title, options in methods.items()}
    setting.print(rows, **{"round 1": first_round})


def lss(given: Any) -> None:
    methods = {
        "LSS": {"method": "lss"},
        "FedAvg": {"method": "fedavg"},
        "FedAvg, equal compute": {"method": "fedavg", "local_epochs": 8},
        "FedProx": {"method": "fedprox"},
        "FedBN": {"method": "fedbn", "test_by_round": False},
        "SWA": {"method": "swa"},
        "Soups": {"method": "soups"},
    }
    print_silos(given, "resnet18-imagenet+64px", (0.001, 0.003, 0.01), **methods)


def lss_paper(given: Any) -> None:
    methods = {"LSS": {"method": "lss"}, "`--preset paper`": {"method": "lss", "preset": "paper"}}
    print_silos(given, "resnet18-imagenet+64px", (0.001, 0.003, 0.01), **methods)


def lss_lora(given: Any) -> None:
    methods = {"LSS": {"method": "lss"}, "FedAvg": {"method": "fedavg", "local_epochs": 8}}
    print_silos(given, "dinov2-small+42px+lora", (0.001, 0.003, 0.01), **methods)


def pfedmoe(given: Any) -> None:
    def split(seed: int) -> Path:
        held_out = {"unseen_clients": 0, "validation_clients": 0, "server_share": 0}
        shares = {"test_share": 0.5, "validation_share": 0.3}
        file = given.data / "cifar10_small.npz"
        clients = {"scheme": "dirichlet:0.1", "clients": 20}
        return given.study.data(file, seed=seed, **clients, **held_out, **shares)

    setting = Setting(given.study, split, {"rounds": 20, "local_epochs": 2})
    names = "pFedMoE", "Standalone", "FedAPEN", "FedProto", "FedKD", "FedGen", "PFL-MoE"
    methods = {name: {"method": name.lower().replace("-", "")} for name in names}
    methods["FedAvg, then fine-tuning"] = {"method": "finetune"}
    rows = {title: setting.tuned(own, (0.01, 0.03, 0.1)) for title, own in methods.items()}
    rows["pFedMoE, a fixed weight of 0.9"] = rows["pFedMoE"] | {"shared_weight": 0.9}
    rows["pFedMoE, the gate at the full rate"] = rows["pFedMoE"] | {"gate_rate_share": 1}
    rows["pFedMoE, `--preset paper`"] = rows["pFedMoE"] | {"preset": "paper"}
    setting.print(rows)


if __name__ == "__main__":
    stages = [ddome, news, takfl, takfl_skewed, takfl_people, lss, lss_paper, lss_lora, pfedmoe]
    run_stages(__doc__, stages, "data")
