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
from pipelines.options.sites import FILE_OPTIONS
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
        self._counted = session.traffic()

    def open(
        self, server: ServerData, options: dict[str, Any], method: Method | None = None
    ) -> SitesBackend:
        """Tells the sites of the run, and returns the store to pass to `runtime.serving`.

        Without the `method` they can only evaluate.
        """
        session, dataset, frozen = self._session, server.dataset, server.encoder.frozen
        needed = threshold_for(len(session.names))
        if method and options["secure_sum"] and session.minimum < needed:
            raise InputError(
                f"--secure_sum needs {needed} sites to answer: two or more, and over half. Raise "
                "--min_sites, or leave it out."
            )
        if method:  # a trial's may differ from the run's
            options = options | vars(method.setting.training.local)
        content = {
            "run": self.run_id,
            "dataset": dataset.manifest,
            "clients": dataset.clients,
            "options": options | dict.fromkeys(FILE_OPTIONS),
            "encoding": {
                "features": server.encoder.features,
                "task": dataset.task,
                "encoder": frozen and dataclasses.asdict(frozen.spec),
            },
            "encoder_weights": frozen and arrays.named(frozen.parameters),
            "method": method and _describe(method),
        }
        self._plan = Plan(secrets.token_hex(8), content)
        if method:  # sites build it now, so that no round times out meanwhile
            session.ask_all("ping", None, self._plan)
        sites = _PlannedSites(session, self._plan, session.names, session.minimum)
        site_of = {number: client["site"] for number, client in enumerate(dataset.clients)}
        roots = {"method": lambda: method} if method else {}
        self._backends.append(SitesBackend(sites, site_of, roots, options["update_clip"]))
        return self._backends[-1]

    @contextlib.contextmanager
    def training(self, run: Run) -> Iterator[None]:
        """Lets the rounds in the block go on with `--min_sites`."""
        self._session.waits_for_all = False
        yield
        self._session.wait_for_absent()  # so that the final figures are of everyone, if possible
        if {"clients", "gates"} & run.manifest["predictor"].keys():  # only a site can export these
            self._session.ask_all("finished", contents_of(run), self._plan)

    def committed(self, run: Run) -> None:
        """Lets the sites remove the states that no checkpoint of the run lists."""
        if listed := sorted({(number, own.sha256) for number, own in run.listed_states()}):
            self._session.tell_all("committed", listed, self._plan)

    def new_traffic(self) -> dict[str, int]:
        """Returns the bytes of the messages since the last call."""
        before, self._counted = self._counted, self._session.traffic()
        return {name: count - before[name] for name, count in self._counted.items()}

    def completed(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Adds the traffic of the last evaluation, and `sites`, which describes this command."""
        if missing := sorted(self._session.missing()):
            _log.warning("The figures leave out the clients of %s.", ", ".join(missing))
        traffic = {} if summary["privacy"] else self.new_traffic()
        return {
            **summary,
            **{name: summary[name] + count for name, count in traffic.items()},
            "sites": {
                "names": self._session.names,
                "missing": missing,
                "rejected_answers": sum(backend.rejected_answers for backend in self._backends),
            },
        }


def _describe(method: Method) -> dict[str, Any]:
    setting = method.setting
    population = {
        f.name: getattr(setting.population, f.name) for f in dataclasses.fields(setting.population)
    }
    return {
        "model": setting.model,
        "plan": method.plan_for_sites(),
        "population": {**population, "pools": sorted(setting.population.pools)},
        "specs": {name: dataclasses.asdict(spec) for name, spec in setting.specs.items()},
        "starts": {name: arrays.named(weights) for name, weights in setting.starts.items()},
    }
