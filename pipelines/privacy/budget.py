"""Divides a private run's budget: it sets δ and the noise, and stops the rounds when ε is spent."""

import dataclasses
import logging
import math
from typing import Any

from keras_models.architectures.names import is_file
from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.options.training import TrainOptions
from pipelines.privacy.view import has_public_rows
from pipelines.runs.accounting import epsilon_of, least_noise, noise_of_one_sum
from pipelines.runs.ledger import SCORES, Account, Ledger
from pipelines.runs.run import Run
from tff_algos.options.person_privacy import noisy_steps

USUAL_DELTA = 1e-5
_DEFAULT_CLIP = 0.5
_SCORE_SHARE = 0.025  # of the budget, for each score to which clients add their own noise
_EPSILONS = (0.05, 16)  # without --epsilon, shares are taken of the rounds' ε, within this range
_MIN_CLIENTS_PER_NOISE = 20  # in a cohort, for each unit of the noise multiplier
_log = logging.getLogger("fedweave")


def checked(options: TrainOptions, dataset: Dataset) -> TrainOptions:
    """Refuses what ε would not cover, and fills in what needs no answer from the clients."""
    if options.init and not is_file(options.init):
        raise InputError(
            f"A private run can't start from the run {options.init}: ε would not cover what that "
            "learnt from clients. Leave out --init, or pass a .keras file trained on public data."
        )
    if options.runtime == "tff":
        raise InputError(
            "TFF's own runtime has no cryptographic generator for the noise. Leave out --runtime."
        )
    if options.protects_clients:
        delta_for(options, dataset, len(dataset.numbers("anchor", "train")))
    return dataclasses.replace(
        options,
        update_clip=options.update_clip or (_DEFAULT_CLIP if options.protects_clients else None),
        # Without a test split, global_test would pool the clients' rows.
        test_by_round=options.test_by_round and bool(dataset.pools["global_test"]["parts"]),
    )


def delta_for(options: TrainOptions, dataset: Dataset, members: int) -> float:
    """Returns the run's δ, for that many clients, or for about that many people."""
    if options.delta is None:
        share = 0.1 / members
        if options.protects_people:  # their count is noisy, and should seldom decide
            share = 10.0 ** math.floor(math.log10(share))
        return min(USUAL_DELTA, share, dataset.manifest.get("max_delta") or 1)
    if options.delta >= 1 / members:
        whose = "people" if options.protects_people else "clients"
        raise InputError(
            f"delta must be below 1 / {members:,} {whose}, or publishing one "
            f"{options.privacy_unit}'s rows would meet the guarantee. Lower it, or leave it out."
        )
    return options.delta


def noise_of_whole_budget(options: dict[str, Any], account: Account) -> float:
    """Returns the noise of one sum that would cost all of ε. Shares of the budget refer to it."""
    delta = min(options["delta"] or 1, USUAL_DELTA)
    if not (epsilon := options["epsilon"]):
        rounds = Account(account.clients, steps=_steps(options)).cost(options, options["rounds"])
        epsilon = min(max(epsilon_of(rounds, delta), _EPSILONS[0]), _EPSILONS[1])
    return noise_of_one_sum(epsilon, delta)


def new_account(
    account: Account, options: dict[str, Any], *, at_sites: bool, adapts: bool
) -> Account:
    """Adds to what preprocessing has cost how a new run's rounds and scores will be charged."""
    if at_sites or options["privacy_unit"] == "person":
        noise = noise_of_whole_budget(options, account) / math.sqrt(_SCORE_SHARE)
        return account._replace(steps=_steps(options), score_noise=noise, rounds=0)
    return account._replace(held_back=SCORES + adapts)  # the clients vote on --adapt


def with_noise(
    options: TrainOptions, flat: dict[str, Any], dataset: Dataset, account: Account
) -> TrainOptions:
    """Fills in δ, and the least noise with which the rounds and scores stay within ε."""
    delta = delta_for(options, dataset, sum(account.people or [account.clients]))

    def suffices(noise: float) -> bool:
        cost = account.cost(flat | {"noise_multiplier": noise}, options.rounds, account.held_back)
        return epsilon_of(cost, delta) <= flat["epsilon"]

    if not (noise := options.noise_multiplier or least_noise(suffices)):
        raise InputError(f"No noise gives ε = {options.epsilon} at δ = {delta}. Raise either.")
    return dataclasses.replace(options, noise_multiplier=noise, delta=delta)


def fit_to_budget(run: Run, ledger: Ledger, done: int) -> None:
    """Says what noise the run adds, and lowers its rounds to those that its ε still allows."""
    options = run.manifest["options"]
    clipped = ("client's update", "update_clip")
    what, clip = clipped if ledger.samples_clients else ("person's gradient", "gradient_clip")
    noise = ledger.noise_multiplier
    _log.info(
        "Each %s is clipped to %g, and the noise multiplier is %g.", what, options[clip], noise
    )
    if ledger.samples_clients and ledger.expected_cohort < _MIN_CLIENTS_PER_NOISE * noise:
        _log.warning(
            "With about %.0f clients a round, that noise may drown their updates. Privacy for "
            "clients needs hundreds: raise --clients_per_round or --epsilon, or protect each "
            "person instead, with --privacy_unit person.",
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


def warn_of_uncovered_rows(dataset: Dataset) -> None:
    """Warns if an earlier fedweave did something with the clients' rows that ε does not cover."""
    if dataset.pools["pretrain"]["examples"] and not has_public_rows(dataset):
        _log.warning(
            "An earlier fedweave began this run with rows that the server took from the clients. "
            "ε does not cover those rows. A new run would not use them."
        )
    if dataset.manifest.get("clients_split_together"):
        _log.warning(
            "An earlier fedweave made %s, in which one client's rows affect how the others' are "
            "split. ε does not cover that. Partition it again.",
            dataset.path,
        )


def _steps(options: dict[str, Any]) -> int:
    return noisy_steps(options) if options["privacy_unit"] == "person" else 1
