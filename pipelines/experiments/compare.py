"""`compare`: trains methods on equal terms, and says which of them to ship."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.architectures.names import Name
from keras_models.base.errors import InputError
from keras_models.tasks.registry import METRICS
from pipelines.clients.store import sharing_rows
from pipelines.data.dataset import Dataset
from pipelines.experiments import sweep
from pipelines.experiments.processes import Jobs, Processes
from pipelines.experiments.repeats import Plan, Repeat, plan_repeats
from pipelines.experiments.results import VALIDATION, Results, Summary
from pipelines.experiments.turn import Done, Turn
from pipelines.experiments.variants import (
    Over,
    Settings,
    Variant,
    config_if_valid,
    on_one_budget,
    read_variants,
    what_differs,
    with_one_model,
    with_tuning,
)
from pipelines.experiments.verdict import is_personal, rivals, small_gap, verdict
from pipelines.options.commands import CompareOptions
from pipelines.options.live_objects import by_name
from pipelines.options.registry import ALONE, METHODS
from pipelines.reports.notebook import Comparison
from pipelines.reports.text.comparison import write_comparison_files
from pipelines.reports.text.coverage import describe_coverage
from pipelines.reports.text.figures import gap
from pipelines.runs.run import Run
from pipelines.sites.paths import dataset_path, open_dataset
from pipelines.training import monitoring
from pipelines.training.config import RunConfig, parse_training_options
from pipelines.training.monitoring import Callback, calling
from pipelines.training.own_task import with_own_task
from tff_algos import runtime
from tff_algos.core.tracing import key_of
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")
_RATES = 3  # learning rates that each default variant tries
LINEAR = "fedavg+model=linear"
_ROUNDS, _MAX_PASSES = (20, 200), 50  # a run's range of rounds, and its passes over the data
_ROWS_IN_A_RUN, _ROWS_IN_A_TRIAL = 500_000, 80_000  # rows trained on, over all rounds
_REPEATS, _ROWS_IN_ALL_REPEATS = (3, 10), 30_000  # small data gets more, as its splits are noisy
_CLIENTS_TO_ROUTE, _CLIENTS_TO_JUDGE = 10, 3
_HOPELESS_STANDARD_ERRORS = 3
# Another process takes about as long to start as these runs do, and a gigabyte of memory.
_RUNS_FOR_A_PROCESS, _MAX_PROCESSES = 12, 4
_DENSE_MODELS = ("linear", "mlp", "table")


def compare(
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    over: Over = (),
    callback: Callback | None = None,
    **options: Any,
) -> Comparison:
    """Trains several methods on the same splits and seeds, and recommends one.

    Args:
        data: A dataset, or a coordinator's kit.
        out: The folder for the runs and the results. Finished runs in it are reused.
        variants: Methods with options, by name: `{"routed": {"method": "ddome", "top_k": 1}}`.
            With neither these nor `methods`, it picks methods that suit the data.
        over: Values to choose from on validation data: `{"learning_rate": [0.01, 0.1]}`.
        callback: Called after each round of each run, as by `train`.
        **options: `methods`, `use`, `seeds`, `vary`, `budget`, and any option of `train`. `methods`
            may list classes too.

    Returns:
        The content of `comparison.json`, with the `recommended` variant and all scores.
    """
    if isinstance(variants, Mapping):
        variants = by_name(variants)
    over = by_name(over) if isinstance(over, Mapping) else over
    with calling(callback):
        return Comparison(_compare(dataset_path(data), Path(out), variants, over, by_name(options)))


def _compare(
    data: Path,
    folder: Path,
    variants: Mapping[str, Mapping[str, Any]] | None,
    over: Over,
    options: Settings,
) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(CompareOptions)}
    settings = CompareOptions(**{name: options.pop(name) for name in names & options.keys()})
    if "method" in options:
        raise InputError("compare takes --methods, such as --methods fedavg,ddome.")
    is_default = not (settings.methods or variants)
    # Real sites apply their policies to a run's options before they describe their rows.
    named = [] if is_default else read_variants(settings.methods, variants or {}, options, over)
    first_run = named[0].options | named[0].grid[0] if named else {**options, "method": "fedavg"}
    dataset = open_dataset(data, first_run)
    task = with_own_task(dataset, first_run).task
    stop_early = "rounds" not in options
    has_unseen = bool(dataset.numbers("unseen")) or settings.vary == "client"
    if settings.use == "new_clients" and not has_unseen:
        raise InputError(
            f"{dataset.path} has no unseen client to stand for new ones. Pass --vary client, or "
            "partition with --unseen_clients."
        )
    use = settings.use or ("new_clients" if has_unseen else "trained_clients")
    skipped: dict[str, str] = {}
    trial_rounds, count = None, _REPEATS[0]
    if is_default:
        variants, skipped = default_variants(dataset, use, options)
        work, trial_rounds = _equal_work(dataset, options)
        options = {**options, **work}
        count = _within(_ROWS_IN_ALL_REPEATS / dataset.manifest["examples"], _REPEATS)
    count = settings.seeds or (1 if settings.vary == "client" else count)
    compared = named or read_variants(settings.methods, variants or {}, options, over)
    shared = parse_training_options({**compared[0].options, "seed": options.get("seed", 0)})[1]
    metric = task.resolve_metric(shared.metric)
    has_grids = any(compared[0].grid)
    rates = 0 if has_grids else settings.budget or _RATES * is_default
    compared = on_one_budget(with_one_model(compared, dataset), settings.budget)

    runs = sum(len(variant.grid) * has_grids + rates + count for variant in compared)
    cores = shared.workers or len(os.sched_getaffinity(0))
    process_count = _process_count(compared, dataset, runs - len([*folder.glob("runs/*")]), cores)
    with (
        folders.locked_output_dir(folder, "comparison", {}, "--out"),
        sharing_rows(),
        Processes(process_count) as processes,
    ):
        seeds = range(shared.seed, shared.seed + count)
        personal = any(is_personal(variant.options["method"]) for variant in compared)
        plan = plan_repeats(
            dataset, folder, seeds, settings.vary, use, personal=personal, run_options=first_run
        )
        first = plan.repeats[0].dataset
        compared = [
            with_tuning(variant, first, stop_early=stop_early, rates=rates) for variant in compared
        ]
        workers = {"workers": cores // process_count} if process_count > 1 else {}
        study = _Study(compared, plan, metric, None if has_grids else trial_rounds, workers)
        study.run(processes, drop_hopeless=is_default)
        content = {"task": task.kind, **study.findings(use), "skipped": skipped}
        comparison = sweep.write_result(folder, "comparison", content)
        write_comparison_files(folder, comparison)
        return comparison


def _process_count(variants: list[Variant], dataset: Dataset, runs: int, cores: int) -> int:
    """Decides how many processes share that many runs. Only small dense models leave cores idle,
    and another process would lack a user's objects."""

    def is_light(options: Settings) -> bool:
        if not (config := config_if_valid(dataset, options)):
            return True  # it fails at once
        names, train = map(Name.parse, config.model_names), config.train
        return (
            all(name.kind == "built_in" and name.base in _DENSE_MODELS for name in names)
            and train.method in METHODS
            and train.runtime == "local"
            and not (train.encoder or train.loss or train.task or train.metric_function)
        )

    count = min(cores, runs // _RUNS_FOR_A_PROCESS, _MAX_PROCESSES)
    if count < 2 or dataset.sites or monitoring.callback() or runtime.gpus():
        return 1
    settings = (variant.options | chosen for variant in variants for chosen in variant.grid)
    return count if key_of(dataset.task) and all(map(is_light, settings)) else 1


class _Study:
    """Runs every variant in every repeat.

    A variant is tuned on each split anew, because one split's validation rows are another's test
    rows. With `trial_rounds` it is tuned only on the first, by trials of that many rounds.
    `workers` holds the option of that name, if processes share the cores.
    """

    def __init__(
        self,
        variants: list[Variant],
        plan: Plan,
        metric: str,
        trial_rounds: int | None,
        workers: Settings,
    ) -> None:
        self._workers, self._begun = workers, set[tuple[str, int]]()
        self._folder, self._plan, self._trial_rounds = plan.repeats[0].folder, plan, trial_rounds
        self._variants = {variant.name: variant for variant in variants}
        # For each variant and repeat: its `runs`, and any `trials` and the `chosen` settings.
        self._outcomes: dict[str, list[dict[str, Any]]] = {name: [] for name in self._variants}
        summaries: dict[str, list[list[Summary]]] = {name: [] for name in self._variants}
        self._results = Results(summaries, metric, plan.overlaps(), plan.same_clients)
        self._failures: dict[str, str] = {}
        self._dropped: dict[str, str] = {}

    def run(self, processes: Processes, *, drop_hopeless: bool) -> None:
        """Runs the first repeat before the others, which may depend on it."""
        running, numbers = self._results.summaries, range(len(self._plan.repeats))
        self._run_repeats(processes, numbers[:1])
        if drop_hopeless and numbers[1:]:
            self._dropped = hopeless(dataclasses.replace(self._results, discounts_tiny=True))
            for name, reason in self._dropped.items():
                _log.info("Dropping %s: %s.", name, reason)
                del running[name]
        self._run_repeats(processes, numbers[1:])

    def _run_repeats(self, processes: Processes, numbers: range) -> None:
        """Leaves out a variant that fails even once, since its other repeats would flatter it."""
        running, repeats = self._results.summaries, self._plan.repeats
        keys = [(name, number) for number in numbers for name in running]
        done: dict[tuple[str, int], Done] = {}
        failed = set[str]()
        for number in numbers if self._workers else ():  # only this thread may partition
            _ = repeats[number].dataset

        def begin(key: tuple[str, int]) -> Turn | None:
            name, number = key
            if name in failed:
                return None
            self._begun.add(key)
            planned = self._begun | {
                (other, n) for other in running.keys() - failed for n in range(len(repeats))
            }
            return self._turn(name, repeats[number], f"[{len(self._begun)} of {len(planned)}]")

        def end(key: tuple[str, int], result: Done) -> None:
            done[key] = result
            if "failure" in result.outcome:
                failed.add(key[0])

        processes.run(Jobs(keys, begin, end))
        for key in filter(done.__contains__, keys):  # in order, whichever process was first
            (name, _), (outcome, summaries) = key, done[key]
            if name in running and "failure" in outcome:
                self._failures[name] = outcome["failure"]
                del running[name], self._outcomes[name]
            elif name in running:
                running[name].append(summaries)
                self._outcomes[name].append(outcome)
        if not running:
            raise InputError("{} failed: {}".format(*next(iter(self._failures.items()))))

    def _turn(self, name: str, repeat: Repeat, progress: str) -> Turn:
        variant, earlier = self._variants[name], self._outcomes[name]
        variant = dataclasses.replace(variant, options=variant.options | self._workers)
        first_seed = self._plan.repeats[0].seeds[0]
        return Turn(
            variant,
            self._folder,
            repeat.dataset,  # an error here is not a variant's failure
            repeat.seeds,
            first_seed,
            self._results.metric,
            self._trial_rounds,
            chosen=earlier[0].get("chosen") if self._trial_rounds and earlier else None,
            title=f"{progress} {name}",
            repeat=repeat.name,
        )

    def findings(self, use: str) -> dict[str, Any]:
        """Returns what `comparison.json` holds about the study."""
        plan, results, folder = self._plan, self._results, self._folder.resolve()
        grids = [self._variants[name].grid for name in self._outcomes]
        tuned = {option for grid in grids for settings in grid for option in settings}
        manifests = {
            name: Run(folder / outcomes[0]["runs"][0]).manifest
            for name, outcomes in self._outcomes.items()
        }
        stored_options = {name: manifest["options"] for name, manifest in manifests.items()}
        recommended, details = verdict(results, use, folder)
        coverage = [*describe_coverage(results.first(recommended))]
        return {
            "metric": results.metric,
            "worst_tenth_metric": results.metric,
            "recommended": recommended,
            "verdict": details,
            "vary": plan.vary,
            "intervals_cover": plan.covers,
            "repeats": [repeat.name for repeat in plan.repeats],
            "same_clients": plan.same_clients,
            "settings_tried": max(map(len, grids)) if tuned else 0,
            "differs": what_differs(stored_options, tuned),
            "server_examples": manifests[recommended]["server_examples"],
            "private": bool(results.first(recommended).get("privacy")),
            "protocols": results.standings(),
            **({"coverage": coverage} if coverage else {}),
            "variants": {
                name: {"options": self._variants[name].options, "repeats": outcomes}
                for name, outcomes in self._outcomes.items()
            },
            "dropped": self._dropped,
            "failures": self._failures,
        }


def default_variants(
    dataset: Dataset, use: str, shared: Settings
) -> tuple[dict[str, Settings], dict[str, str]]:
    """Returns what to compare if no method is named, and why each of the others can't run."""
    plain = RunConfig.of(dataset, {**shared, "method": "fedavg"})
    linear = {"model": "linear", "init": None}
    alone, adapt = {"method": ALONE, "adapt": False}, dataset.task.has_classes
    variants: dict[str, Settings] = {
        LINEAR: {"method": "fedavg", **linear},
        "fedavg": {"method": "fedavg"},
        f"{ALONE}+model=linear": {**alone, **linear},
        ALONE: alone,
    }
    if plain.model == "linear":
        del variants["fedavg"], variants[ALONE]
    if adapt and not plain.local.adapt:
        variants["fedavg+adapt"] = {"method": "fedavg", "adapt": True}
    if len(plain.population.ids) >= _CLIENTS_TO_ROUTE:
        variants["ddome" + "+adapt" * adapt] = {"method": "ddome", "adapt": adapt}
    if use == "trained_clients":
        variants["finetune"] = {"method": "finetune", "adapt": False}
    refused = {}
    for name, options in variants.items():
        if dataset.task.reads_windows and options.get("model") == "linear":
            refused[name] = "A linear model does not predict next tokens."
            continue
        try:
            RunConfig.of(dataset, shared | options)
        except InputError as error:
            refused[name] = str(error)
    return {name: variants[name] for name in variants if name not in refused}, refused


def _equal_work(dataset: Dataset, options: Settings) -> tuple[Settings, int]:
    """Returns the rounds and epochs that all variants get, and the rounds of a tuning trial."""
    config = RunConfig.of(dataset, {**options, "method": "fedavg"})
    sizes, epochs = [*config.population.sizes.values()], config.local.local_epochs
    share_of_clients = min(config.train.clients_per_round / len(sizes), 1)
    rows_per_round = max(epochs * sum(sizes) * share_of_clients, 1)
    rounds = config.train.rounds
    if "rounds" not in options:
        rows = min(_ROWS_IN_A_RUN, _MAX_PASSES * sum(sizes))
        rounds = min(_within(rows / rows_per_round, _ROUNDS) // 10 * 10, rounds)
    trial = min(max(math.ceil(_ROWS_IN_A_TRIAL / rows_per_round), 5), rounds)
    return {"rounds": rounds, "local_epochs": epochs}, rounds if 2 * trial > rounds else trial


def hopeless(results: Results) -> dict[str, str]:
    """Finds the variants that are far behind on validation data, and says by how much.

    The linear model and the best way to train alone are never among them: they are the baselines.
    """
    metric, names = METRICS[results.metric], [*results.summaries]
    alone = [name for name in names if results.first(name)["method"] == ALONE]
    kept = {LINEAR, *(rivals(results, alone) or [alone])[0][:1]}
    reasons = {}
    for leader, *others in rivals(results, names):
        if len(results.figures(leader, VALIDATION)[0]) < _CLIENTS_TO_JUDGE:
            continue
        for name in (other for other in others if other not in kept):
            behind = results.difference(leader, name, VALIDATION)
            least = max(_HOPELESS_STANDARD_ERRORS * behind["error"], small_gap(results, leader))
            if abs(behind["mean"]) > least:
                reasons[name] = f"on validation data, it trailed {leader} by {gap(behind, metric)}"
    return reasons


def _within(value: float, bounds: tuple[int, int]) -> int:
    return min(max(int(value), bounds[0]), bounds[1])
