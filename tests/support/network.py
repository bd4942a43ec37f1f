"""A federation on one machine, with each site in a network namespace of its own.

Every process is forked from this one, which has imported TensorFlow but run nothing.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nvflare.fuel.f3.streaming import stream_utils

import pipelines.federated  # noqa: F401  (what each process would import)
from pipelines.cli.main import main

HOST = "10.0.0.1"
_SIGNAL_WHEN_THE_PARENT_ENDS = 1


def isolate() -> None:
    """Starts this program again in a network of its own, where only its own processes are."""
    if not os.environ.get("SITES_ISOLATED"):
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, {**os.environ, "SITES_ISOLATED": "1"})
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    ip("link set lo up")
    ip(f"address add {HOST}/32 dev lo")


def ip(line: str, inside: int | None = None) -> None:
    enter = ["nsenter", "--net", "--target", str(inside)] if inside else []
    subprocess.run([*enter, "ip", *line.split()], check=True)


class Process:
    """Runs `work` in a child, in the network of the process `inside`. Its result is the status."""

    def __init__(self, log: Path, work: Callable[[], Any], inside: int | None = None) -> None:
        sys.stdout.flush()
        self.log, self.status, self.pid = log, None, os.fork()
        if self.pid:
            return
        status = 70
        try:
            ctypes.CDLL(None).prctl(_SIGNAL_WHEN_THE_PARENT_ENDS, signal.SIGKILL)
            stream_utils.sid_base = time.time_ns() // 1000  # or its streams seem to be old ones
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            if inside and ctypes.CDLL(None).setns(os.open(f"/proc/{inside}/ns/net", 0), 0):
                raise OSError("setns")
            status = work() or 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            sys.stdout.flush()
            os._exit(status)

    def has_ended(self) -> bool:
        if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        return self.status is not None

    def finish(self) -> None:
        while not self.has_ended():
            time.sleep(0.1)
        if self.status:
            sys.exit(f"A process ended with status {self.status}:\n{self.log.read_text()[-3000:]}")

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def kill(self) -> None:
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def fedweave(log: Path, *words: object, inside: int | None = None) -> Process:
    return Process(log, lambda: main([*map(str, words)]), inside)


def summary_of(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def has_committed(run: Path, number: int) -> bool:
    return any(int(path.name) >= number for path in run.glob("checkpoints/[0-9]*"))


class Federation(contextlib.ExitStack):
    """`files` are by site, and `flags` say how all are read."""

    def __init__(
        self, folder: Path, files: Mapping[str, Path], flags: str = "", *, loopback: bool = False
    ) -> None:
        super().__init__()
        self.folder, self.kit = folder, folder / "kits" / "coordinator"
        self._files, self._flags, self._loopback = dict(files), flags.split(), loopback
        self._networks: dict[str, int] = {}
        self.processes: dict[str, Process] = {}

    def __enter__(self) -> "Federation":
        self.folder.mkdir(parents=True, exist_ok=True)
        host = "localhost" if self._loopback else HOST
        words = "--out", self.kit.parent, "--sites", ",".join(self._files), "--host", host
        if not self.kit.exists():
            fedweave(self.folder / "provision.log", "provision", *words).finish()
        self.callback(lambda: [process.kill() for process in self.processes.values()])
        self.start("coordinator")
        for site, file in [*self._files.items()]:
            self.add(site, file)
        return self

    def add(self, site: str, file: Path) -> None:
        """Gives a site that has a kit its own network and a copy of that kit, and starts it."""
        self._files[site] = file
        if not self._loopback:
            self._add_network([*self._files].index(site) + 1, site)
        self.install_kit(site)
        self.start(site)

    def install_kit(self, site: str) -> None:
        shutil.copytree(self.kit.parent / "sites" / site, self.kit_of(site), dirs_exist_ok=True)

    def kit_of(self, site: str) -> Path:
        return self.folder / f"{site}-kit"

    def start(self, name: str) -> None:
        words: list[object] = ["coordinator", self.kit]
        if name in self._files:
            words = ["site", self.kit_of(name), self._files[name], *self._flags]
            words += ["--state", self.folder / name]
        log = self.folder / f"{name}.log"
        self.processes[name] = fedweave(log, *words, inside=self._networks.get(name))

    def train(self, run: str, flags: str) -> Process:
        words = "train", self.kit, "--out", self.folder / run, "--resume", *flags.split()
        self.processes["train"] = fedweave(self.folder / f"{run}.log", *words)
        return self.processes["train"]

    def trained(self, run: str, flags: str) -> dict[str, Any]:
        self.train(run, flags)
        self.wait(lambda: False)
        return summary_of(self.folder / run)

    def wait(self, condition: Callable[[], bool]) -> None:
        """Waits for the condition or for the end of `train`, and exits if any process fails."""
        while not condition():
            for name, process in self.processes.items():
                if process.has_ended():
                    process.finish()
                    if name == "train":
                        return
            time.sleep(0.02)

    def set_link(self, site: str, state: str) -> None:
        ip(f"link set site{[*self._files].index(site) + 1} {state}")

    def bytes_on_the_wire(self) -> int:
        """Counts both directions of all sites' links, with their TLS, TCP and IP headers."""
        lines = [line.split() for line in Path("/proc/self/net/dev").read_text().splitlines()]
        return sum(int(cells[1]) + int(cells[9]) for cells in lines if cells[0].startswith("site"))

    def _add_network(self, number: int, site: str) -> None:
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.callback(holder.kill)
        self.callback(ip, f"link delete site{number}")
        holder.stdout.readline()
        self._networks[site] = inside = holder.pid
        ip(f"link add site{number} type veth peer name eth0 netns {inside}")
        ip(f"address add 10.0.{number}.1/24 dev site{number}")
        ip(f"link set site{number} up")
        ip(f"address add 10.0.{number}.2/24 dev eth0", inside)
        ip("link set eth0 up", inside)
        ip(f"route add {HOST} via 10.0.{number}.1", inside)
