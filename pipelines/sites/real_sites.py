"""`RealSites`: the federation whose clients are at other machines, as the coordinator sees it."""

import collections
import contextlib
import ctypes
import dataclasses
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.predictors.base import Predictor
from pipelines.data.dataset import Dataset
from pipelines.evaluation.summary import require_tested
from pipelines.loading.server_data import ServerData
from pipelines.options.commands import FILE_OPTIONS
from pipelines.options.training import RuntimeOptions
from pipelines.privacy.statistics import Holders
from pipelines.runs import provenance
from pipelines.runs.ledger import LEDGER_FOLDER, is_private
from pipelines.runs.run import Run
from pipelines.sites import register
from pipelines.sites.flare import connect_with_kit
from pipelines.sites.noisy_statistics import holders_at_sites
from pipelines.sites.protocol import Connect
from pipelines.sites.session import Plan, Session, Wait
from pipelines.training import devices
from pipelines.training.federation import Federation
from tff_algos.runtime.backends.sites.driver import SitesBackend
from tff_algos.runtime.backends.sites.hiding import Kind
from tff_algos.templates.method import Method
from tfx_artifacts.store import arrays, folders

_UPDATE = str(Kind.UPDATE)


class RealSites(Federation):
    """The sites that agreed on `dataset`. `connect` opens the link to them.

    Attributes:
        purpose: What the sites' logs say of work that is for no run's folder.
        hides_nobody: Whether a site gives only the scores that it may show on its own.
    """

    is_simulated = False

    def __init__(self, dataset: Dataset, connect: Connect = connect_with_kit) -> None:
        super().__init__(dataset)
        self._connect, self.purpose, self.hides_nobody = connect, "scoring an export", False
        self._training = dataset.training_sites

    def holders(self, options: dict[str, Any]) -> contextlib.AbstractContextManager[Holders]:
        return holders_at_sites(self.dataset, options | dict.fromkeys(FILE_OPTIONS), self._connect)

    @contextlib.contextmanager
    def connected(self, options: RuntimeOptions, run_folder: Path | None = None) -> Iterator[None]:
        names = [*self.dataset.sites]
        _check_options(vars(options), len(names))
        run = Run(run_folder) if run_folder and folders.kind_of(run_folder) == "run" else None
        self.manifest_entries["run_id"] = run.manifest["run_id"] if run else secrets.token_hex(8)
        if run:
            self._register(run)
        if run_folder:
            self.purpose = f"the run {run_folder.resolve().name!r}"
        self._run_folder = run_folder or Path()
        self._backends: list[SitesBackend] = []
        minimum = options.min_sites or len(names)
        with (
            self._connect(self.dataset.coordinator_folder) as (link, valid),
            contextlib.closing(Session(link, names, minimum, options.round_timeout)) as session,
            devices.open_runtime(options),
        ):
            for name in names:
                if name not in valid:
                    session.leave_out(name, "it is revoked")
            self._session, self._counted = session, session.traffic()
            session.progress.update(run=self.manifest_entries["run_id"], purpose=self.purpose)
            # A new run's plan and initial scores must not depend on who happens to be there.
            session.wait = Wait.FOR_PRESENT if run else Wait.FOR_ALL
            yield

    def clients(
        self, server: ServerData, options: dict[str, Any], method: Method | None = None
    ) -> SitesBackend:
        session, dataset, frozen = self._session, server.dataset, server.encoder.frozen
        fewest = min(session.minimum, options["clients_per_round"], len(self._training))
        if method and options["secure_sum"] and fewest < 2:
            raise InputError(
                "--secure_sum needs two or more sites in each round, since a sum of one site shows "
                "its update. Raise --clients_per_round and --min_sites, or leave it out."
            )
        content = {
            "run": self.manifest_entries["run_id"],
            "purpose": f"{self.purpose} ({options['method']})",
            "hides_nobody": self.hides_nobody,
            "dataset": dataset.manifest,
            "clients": dataset.clients,
            "options": options | dict.fromkeys(FILE_OPTIONS),
            "encoding": {
                "features": server.encoder.features,
                "task": dataset.manifest["task"],
                "encoder": frozen and dataclasses.asdict(frozen.spec),
            },
            "encoder_weights": frozen and arrays.named(frozen.parameters),
            "method": method and _describe(method),
        }
        session.plan, self._is_private = Plan(secrets.token_hex(8), content), is_private(options)
        if method:  # sites build it now, so that no round times out while they do
            session.ask_all("ping", None)
        site_of = {number: client["site"] for number, client in enumerate(dataset.clients)}
        computations = method.computations() if method else {}
        # Whether one site withholds depends on the others, which ε for a whole site can't allow.
        needs_all = self._is_private and options["privacy_unit"] == "client"
        sites, clip = session.among(self._training), options["update_clip"]
        self._backends.append(SitesBackend(sites, site_of, computations, clip, needs_all))
        return self._backends[-1]

    @contextlib.contextmanager
    def training(self, run: Run, predictor: Predictor) -> Iterator[None]:
        """Lets the rounds go on with `--min_sites`. Afterwards, sites get their copy of the run."""
        self._register(run)
        self._session.wait = Wait.FOR_PRESENT
        yield
        self._session.wait_for_absent()  # so that the final figures cover every site, if possible
        if predictor.has_client_models:  # only a site can export these
            self._session.ask_all("finished", _copy_for_sites(run), self._training)

    @contextlib.contextmanager
    def in_round(self, number: int) -> Iterator[None]:
        self._session.progress["round"] = number
        for backend in self._backends:
            backend.round_number = number
        before = self._session.wait
        self._session.wait = max(before, Wait.FOR_MINIMUM)
        yield
        self._session.wait = before

    def committed(self, run: Run) -> None:
        """Lets the sites remove the states that no checkpoint lists, and returns free memory."""
        if listed := sorted({(number, entry.sha256) for number, entry in run.listed_states()}):
            self._session.tell_all("committed", listed)
        # Many threads free large messages, and glibc would keep ever more of that memory.
        ctypes.CDLL(None).malloc_trim(0)

    def measured_traffic(self) -> dict[str, int]:
        if self._is_private:  # real bytes would reveal the size of each cohort
            return {}
        before, self._counted = self._counted, self._session.traffic()
        return {name: count - before[name] for name, count in self._counted.items()}

    def missing(self) -> list[str]:
        """Lists the sites that are absent now, or have refused."""
        return sorted(self._session.missing())

    def completed(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Adds the traffic of the last evaluation, and which sites took part in this command."""
        missing = self.missing()
        require_tested(summary, missing, self._run_folder)
        withheld: dict[str, dict[str, int]] = {}
        counts = sum((backend.withheld for backend in self._backends), collections.Counter[Any]())
        for (site, kind), count in sorted(counts.items()):
            withheld.setdefault(site, {})[str(kind)] = count
        reasons = {site: f": {reason}" for site, reason in self._session.refusals.items()}
        absences = [
            f"The site {site} was missing at the end of the run{reasons.get(site, '')}."
            for site in missing
        ] + [
            f"The site {site} had too few people to give its update in {kinds[_UPDATE]:,} sums."
            for site, kinds in withheld.items()
            if _UPDATE in kinds
        ]
        held_out = self.dataset.manifest["held_out_sites"]
        for site in held_out if "unseen_clients" not in summary["protocols"] else ():
            absences.append(f"The site {site} is not scored: only a site that trains has a model.")
        return {
            **summary,
            "left_out": [*summary["left_out"], *absences],
            **{name: summary[name] + count for name, count in self.measured_traffic().items()},
            "sites": {
                "names": self._session.names,
                "held_out": held_out,
                "missing": sorted({*missing, *self.dataset.manifest["refusing_sites"]}),
                "withheld": withheld,
                "rejected_answers": sum(backend.rejected_answers for backend in self._backends),
            },
        }

    def _register(self, run: Run) -> None:
        kit, sites = self.dataset.coordinator_folder, provenance.source_of_run(run).sites
        register.enter(kit, "run", run.path, sites, run_id=run.manifest["run_id"])


def _check_options(options: dict[str, Any], sites: int) -> None:
    if (options["min_sites"] or 0) > sites:
        raise InputError(f"--min_sites is more than the {sites} sites. Lower it.")
    if options["runtime"] != "local":
        raise InputError("The clients run at their sites. Leave out --runtime.")
    if options.get("strategy") in ("mirrored", "spread"):
        raise InputError("Each site trains on one device. Leave out --strategy.")
    if options.get("diagnostics"):
        raise InputError("--diagnostics samples rows, which no real site allows. Leave it out.")
    if options.get("compress_bits") and options.get("update_clip"):
        raise InputError(
            "The coordinator can't check the clip of a compressed update. Leave out "
            "--compress_bits or --update_clip."
        )


def _describe(method: Method) -> dict[str, Any]:
    """Returns the plain data and arrays from which a site builds the same method."""
    setting = method.setting
    fields = dataclasses.fields(setting.population)
    population = {field.name: getattr(setting.population, field.name) for field in fields}
    return {
        "model": setting.model,
        "plan": method.plan_for_sites(),
        "population": {**population, "pools": sorted(setting.population.pools)},
        "specs": {name: dataclasses.asdict(spec) for name, spec in setting.specs.items()},
        "starts": arrays.named(setting.starts),
    }


def _copy_for_sites(run: Run) -> dict[str, Any]:
    """Returns what a site needs of the run's kept checkpoint, as plain data and arrays."""
    checkpoint = run.kept_checkpoint()
    options = {**run.manifest["options"], "rounds": checkpoint.round}  # the copy ends there
    files = {"state": checkpoint.state_file, "fixed": run.fixed_file}
    return {
        "manifest": {**run.manifest, "options": options},
        "ledger": run.ledger() and folders.read_manifest(run.path / LEDGER_FOLDER, "ledger"),
        "history": [*map(run.published, checkpoint.history)],
        "states": [(n, entry.sha256) for n, entry in checkpoint.client_states.entries.items()],
        **{
            name: arrays.load(file, like=arrays.load_named(file), store=run.frozen_file)
            for name, file in files.items()
        },
    }
