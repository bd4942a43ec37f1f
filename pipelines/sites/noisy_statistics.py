"""Puts a private run's questions on preprocessing to real sites, and answers them there."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.privacy.statistics import Question, noisy_answer, sample_of
from pipelines.sites.agreement import agreeing
from pipelines.sites.budget import SiteAccount
from pipelines.sites.protocol import Connect
from pipelines.sites.session import Session
from pipelines.sites.site_rows import Schema, SiteFile
from tff_algos.runtime.backends.sites.gate import Gate, Refusal
from tff_algos.runtime.backends.sites.summing import Message, sum_at_sites

KIND = "noisy_statistics"


@contextlib.contextmanager
def holders_at_sites(
    dataset: Dataset, options: dict[str, Any], connect: Connect
) -> Iterator["SiteHolders"]:
    """Reaches the sites, which first check that they can afford a run with these options."""
    purpose = f"noisy statistics for {options['method']}"
    with agreeing(dataset.coordinator_folder, connect, options, purpose, dataset.sites) as session:
        session.spares_misfits = False
        yield SiteHolders(dataset, options, session)


class SiteHolders:
    """The coordinator's side. Histograms are masked as well, like every sum."""

    def __init__(self, dataset: Dataset, options: dict[str, Any], session: Session) -> None:
        self._dataset, self._session = dataset, session
        self._sites = [dataset.clients[n]["site"] for n in dataset.numbers("anchor", "train")]
        self._body = {
            "schema": dataset.manifest["schema"],
            "fingerprints": dataset.sites,
            "budget": [options["epsilon"], options["delta"]],
        }

    def outputs(self) -> list[str]:
        return self._dataset.task.target_names  # the sites have named only common ones

    def ask(self, question: Question) -> list[Any]:
        answers = self._session.ask_all(KIND, {**self._body, "question": question})
        self._require_all([*answers])
        return [answers[site] for site in self._sites]

    def add_up(self, question: Question) -> np.ndarray:
        like = np.zeros((len(question["columns"]), np.shape(question["grids"])[-1] + 1), np.int64)
        body = {**self._body, "question": question}
        (total,), sites = sum_at_sites(self._session, KIND, body, [like])
        self._require_all(sites)
        return total

    def _require_all(self, answered: list[str]) -> None:
        if absent := sorted({*self._sites} - {*answered}):
            raise InputError(
                f"A private run can't start without the statistics of {', '.join(absent)}. The "
                "output there says why it gave none."
            )


def answer(
    body: Message, account: SiteAccount, file: SiteFile, secret: bytes, gate: Gate
) -> object:
    """The site's side. Its noise protects each person, whatever the run's unit."""
    rows, question = file.under(Schema(*body["schema"])), body["question"]
    if (fingerprint := rows.fingerprint(secret)) not in body["fingerprints"].values():
        raise Refusal("its file has changed since the sites agreed on the dataset")

    def compute() -> Any:
        examples = rows.for_person_privacy().read_party("train", "main")
        return noisy_answer(question, sample_of(examples, examples.people, rows.schema.features))

    noisy = account.statistic(question, [fingerprint, body["schema"]], body["budget"], compute)
    if question["kind"] == "histograms":
        return gate.offer_statistics(lambda _: [noisy], people=None)
    return noisy
