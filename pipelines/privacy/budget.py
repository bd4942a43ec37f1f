"""Fills in a private run's noise, clip and δ, and finds the rounds that it can afford."""

import dataclasses
import logging

from keras_models.architectures.names import is_file
from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.options.training import TrainOptions
from pipelines.runs.ledger import Ledger, held_back, noise_for, sampling_rate
from pipelines.runs.run import Run

_DEFAULT_CLIP = 0.5
_MIN_CLIENTS_PER_NOISE = 20  # in a cohort, for each unit of the noise multiplier
_log = logging.getLogger("fedweave")


def resolve_privacy(options: TrainOptions, dataset: Dataset, *, adapt: bool) -> TrainOptions:
    """Returns the options with the noise, the clip and δ filled in, after checking them."""
    clients = len(dataset.numbers("anchor", "train"))
    if options.init and not is_file(options.init):
        raise InputError(
            f"A private run can't start from the run {options.init}: ε would not cover what that "
            "learnt from clients. Leave out --init, or pass a .keras file trained on public data."
        )
    delta = options.delta or min(1e-5, 0.1 / clients)
    if delta >= 1 / clients:
        raise InputError(
            f"delta must be below 1 / {clients:,} clients, or publishing one client's rows would "
            "meet the guarantee. Lower it, or leave it out."
        )
    noise = options.noise_multiplier
    if noise is None and options.epsilon:
        rate = sampling_rate(options.clients_per_round, clients)
        releases = options.rounds + held_back(adapt=adapt)
        noise = noise_for(options.epsilon, releases, rate, delta)
        if noise is None:
            raise InputError(f"No noise gives ε = {options.epsilon} at δ = {delta}. Raise either.")
    return dataclasses.replace(
        options,
        noise_multiplier=noise,
        update_clip=options.update_clip or _DEFAULT_CLIP,
        delta=delta,
        # Without a test split, global_test would pool the clients' rows.
        test_by_round=options.test_by_round and bool(dataset.pools["global_test"]["parts"]),
    )


def warn_of_uncovered_rows(dataset: Dataset) -> None:
    """Warns if `partition` did something with the clients' rows that ε does not cover."""
    if rows := dataset.server_rows_from_clients:
        _log.warning(
            "ε does not cover the %s rows that the server took from the clients. Partition again "
            "with --server_data FILE of public rows, or with --server_share 0.",
            f"{rows:,}",
        )
    if dataset.manifest.get("clients_split_together"):
        _log.warning(
            "An earlier fedweave made %s, in which one client's rows affect how the others' are "
            "split. ε does not cover that. Partition it again.",
            dataset.path,
        )


def fit_to_budget(run: Run, ledger: Ledger, done: int) -> None:
    """Lowers the run's rounds to those that its ε still allows."""
    options = run.manifest["options"]
    _log.info(
        "Each client's update is clipped to %g, and the noise multiplier is %g.",
        options["update_clip"],
        options["noise_multiplier"],
    )
    if ledger.expected_cohort < _MIN_CLIENTS_PER_NOISE * ledger.noise_multiplier:
        _log.warning(
            "With about %.0f clients a round, that noise may drown their updates. Privacy needs "
            "hundreds: raise --clients_per_round, or else --epsilon.",
            ledger.expected_cohort,
        )
    if (last := done + ledger.affordable(options["rounds"] - done)) < options["rounds"]:
        _log.warning(
            "ε = %g lasts only until round %d of %d, since rounds that were lost and repeated "
            "count too. A higher --epsilon allows more.",
            options["epsilon"],
            last,
            options["rounds"],
        )
        run.amend({"options": {**options, "rounds": last}})
