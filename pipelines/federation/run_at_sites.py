"""Runs a run's clients at real sites: what they are told of it, and what it records of them."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from keras_models.base.errors import InputError
from pipelines.federation.session import Plan, Session
from pipelines.loading.server_data import ServerData
from pipelines.runs.run import Run
from pipelines.runs.site_copy import contents_of
from tff_algos.runtime.backends.sites.driver import Ask, SitesBackend
from tff_algos.runtime.backends.sites.masking import threshold_for
from tff_algos.templates.method import Method
from tfx_artifacts.store import arrays

T = TypeVar("T")
_log = logging.getLogger("fedweave")


@dataclasses.dataclass
class _PlannedSites:
    """The sites, each of which gets `plan` before its first request."""

    session: Session
    plan: Plan
    names: list[str]
    minimum: int

    def gather(self, tasks: Mapping[str, Callable[[Ask], T]]) -> dict[str, T]:
        return self.session.gather(tasks, self.plan)


class RunAtSites:
    def __init__(self, session: Session, run_id: str) -> None:
        self._session, self.run_id = session, run_id
        self._backends: list[SitesBackend] = []

    def open(
        self, server: ServerData, options: dict[str, Any], method: Method | None = None
    ) -> SitesBackend:
        """Tells the sites of the run, and returns the store to pass to `runtime.serving`.

        Without the `method` they can only evaluate.
        """
        session, dataset, frozen = self._session, server.dataset, server.encoder.frozen
        if options["secure_sum"] and session.minimum < (
            needed := threshold_for(len(session.names))
        ):
            raise InputError(
                f"--secure_sum needs {needed} sites to answer: two or more, and over half. Raise "
                "--min_sites, or leave it out."
            )
        content = {
            "run": self.run_id,
            "dataset": dataset.manifest,
            "clients": dataset.clients,
            "options": options | dict.fromkeys(("public_data", "server_data", "init")),
            "features": server.encoder.features,
            "encoder": frozen
            and {
                "spec": dataclasses.asdict(frozen.spec),
                "weights": arrays.named(frozen.parameters),
            },
            "method": method and _describe(method),
        }
        self._plan = Plan(secrets.token_hex(8), content)
        session.ask_all("ping", None, self._plan)
        sites = _PlannedSites(session, self._plan, session.names, session.minimum)
        site_of = {number: client["site"] for number, client in enumerate(dataset.clients)}
        roots = {"method": lambda: method} if method else {}
        self._backends.append(SitesBackend(sites, site_of, roots, options["update_clip"]))
        return self._backends[-1]

    @contextlib.contextmanager
    def training(self, run: Run) -> Iterator[Callable[[], None]]:
        """Lets the rounds in the block go on with `--min_sites`. It yields a function to call after
        each commit, so that sites can remove the states that no checkpoint lists."""

        def committed() -> None:
            if listed := sorted({(number, own.sha256) for number, own in run.listed_states()}):
                self._session.tell_all("committed", listed, self._plan)

        self._session.waits_for_all = False
        yield committed
        self._session.wait_for_absent()  # so that the final figures are of everyone, if possible
        if "clients" in run.manifest["predictor"]:  # each site exports its own clients' models
            self._session.ask_all("finished", contents_of(run), self._plan)

    def summary(self) -> dict[str, Any]:
        """Returns the summary's `sites`, which describes only this command."""
        if missing := sorted(self._session.missing()):
            _log.warning("The figures leave out the clients of %s.", ", ".join(missing))
        return {
            "names": self._session.names,
            "missing": missing,
            "rejected_answers": sum(backend.rejected_answers for backend in self._backends),
            **self._session.traffic(),
        }


def _describe(method: Method) -> dict[str, Any]:
    setting = method.setting
    population = {
        f.name: getattr(setting.population, f.name) for f in dataclasses.fields(setting.population)
    }
    return {
        "model": setting.model,
        "population": {**population, "pools": sorted(setting.population.pools)},
        "specs": {name: dataclasses.asdict(spec) for name, spec in setting.specs.items()},
        "starts": {name: arrays.named(weights) for name, weights in setting.starts.items()},
    }
