"""A federation in one process. Its messages are the real bytes, handed over without a network."""

import contextlib
import queue
from unittest import mock

from pipelines.sites import flare
from pipelines.sites.agent import open_agent
from support import files
from tfx_artifacts.store import folders

READING = {"label": "outcome", "client_column": "clinic"}
SMALL = {"rounds": 2, "model": "mlp-4", "pretrain_steps": 0, "clients_per_round": 3}


class Federation:
    """`rows` are by site. `on_request(site, content)` may stop a site, and `tamper(site, answer)`
    may change what it sends."""

    def __init__(self, folder, rows, **options):
        self.folder, self.kit, self.options = folder, folder / "coordinator", options
        self.rows, self.agents, self._open = rows, {}, {}
        self.requests, self.answers = [], []
        self.progress = {}
        self.on_request, self.tamper = lambda *_: None, lambda _, answer: answer

    def __enter__(self):
        manifest = {"host": "localhost", "port": 0, "sites": [*self.rows], "sha256": {}}
        (self.kit / "startup").mkdir(parents=True, exist_ok=True)
        folders.write_manifest(self.kit, "kit", manifest)
        open_other_link = flare.open_link

        def open_link(kit):
            is_ours = kit.path == self.kit.resolve()
            return contextlib.nullcontext(self) if is_ours else open_other_link(kit)

        self._patch = mock.patch.object(flare, "open_link", open_link)
        self._patch.start()
        with contextlib.ExitStack() as stack:  # which cleans up if a site can't start
            stack.push(self)
            for site, rows in self.rows.items():
                files.write_rows(self.folder / site, rows)
                self.start(site)
            stack.pop_all()
        return self

    def __exit__(self, *_):
        for site in [*self.agents]:
            self.stop(site)
        self._patch.stop()

    def start(self, site, earlier_secret=None, **options):
        self.stop(site)
        stack = self._open[site] = contextlib.ExitStack()
        suffix = ".npz" if isinstance(self.rows.get(site), dict) else ".csv"
        arguments = site, self.folder / f"{site}{suffix}", self.folder / site
        self.agents[site] = stack.enter_context(
            open_agent(*arguments, self.options | options, earlier_secret)
        )

    def stop(self, site):
        if self.agents.pop(site, None):
            self._open.pop(site).close()

    def why_late(self, site):
        return "it is at work" if site in self.agents else "it is stopped"

    def ask(self, site, content, seconds, stop):
        self.on_request(site, content)
        if site not in self.agents:
            return None
        answers = queue.SimpleQueue()
        self.agents[site].submit(content, answers.put)
        self.requests.append((site, content))
        self.answers.append((site, answer := answers.get()))
        return self.tamper(site, answer)
