"""Sites without files, for small computations. Messages pass through their real bytes."""

import hashlib

import numpy as np

from tff_algos import runtime
from tff_algos.runtime.backend import Threads
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.driver import SitesBackend
from tff_algos.runtime.backends.sites.gate import Gate
from tff_algos.runtime.backends.sites.worker import SiteWorker


class Sites:
    """`values` has each client's value, by the kind of handle. `clients` lists the clients of each
    site, and `people` has the person of each row of each client. By default each client has a
    site to itself, and 100 people."""

    def __init__(self, computation, values, clip=None, clients=None, people=None, **by_site):
        self.computation, self.values = computation, values
        count = len(next(iter(values.values())))
        self.clients = clients or [[number] for number in range(count)]
        self.people_of = [
            1000 * number + (np.arange(rows) if isinstance(rows, int) else np.array(rows))
            for number, rows in enumerate(people or [100] * count)
        ]
        self.names = [*"abcdefgh"[: len(self.clients)]]
        self.traffic, self.kept, self.named = [], {}, {"round": computation}
        self.tamper, self.is_gone = lambda site, answer: None, lambda site, body: False
        self.gates, self.workers = {}, {}
        self.backend = SitesBackend(self, dict(enumerate(self.names)), self.named, clip)
        for site in self.names:
            self.start(site, **by_site.get(site, {}))

    def start(self, site, **options):
        self.gates[site] = Gate(site, **options)
        self.workers[site] = SiteWorker(self.named, self, Threads(1), self.gates[site])

    def __call__(self, *shared):
        numbers = range(len(self.names))
        self.backend.rejected_answers = 0
        handles = [[runtime.ClientHandle(n, kind) for n in numbers] for kind in self.values]
        with runtime.serving(self.backend, None), runtime.missing_clients() as self.missing:
            return self.computation(*shared, *handles)

    def clients_in(self, handle):
        return [runtime.ClientHandle(n, handle.kind) for n in self.clients[handle.client]]

    def load(self, handle):
        return self.values[handle.kind][handle.client]

    def people(self, handle):
        return self.people_of[handle.client]

    def keep(self, party, states):
        self.kept[party] = states
        return hashlib.sha256(bytes([party])).hexdigest()

    def gather(self, tasks):
        results = {}
        for site, task in tasks.items():

            def ask(kind, body, site=site):
                if self.is_gone(site, body):
                    raise TimeoutError
                body = wire.decode(wire.encode(body))
                work = (
                    self.workers[site].run_pass if kind == "pass" else self.gates[site].secure_step
                )
                answer = wire.decode(wire.encode(work(body)))
                self.traffic.append((site, body, answer))
                self.tamper(site, answer)
                return answer

            try:
                results[site] = task(ask)
            except TimeoutError:
                continue
        return results

    def vectors(self, site):
        """Returns the masked vectors that a site has sent, by part, for each attempt."""
        answers = (answer for name, _, answer in self.traffic if name == site)
        return [answer["masked"] for answer in answers if answer and "masked" in answer]
