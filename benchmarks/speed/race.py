"""One FedAvg workload on fedweave and its peers, side by side in one run.

Each contender is a process of its own, and they take turns round by round, so that a noisy machine
slows them alike. The peers need an environment of their own: `pip install torch pfl
'flwr[simulation]' jax`. With uv, add `--compile-bytecode`, or they may start twice as slowly. Stock
TFF and Flower's Ray listen on every interface, so keep them off the network:

    unshare -rn sh -c 'ip link set lo up && python benchmarks/speed/race.py tiny many mlp cnn \\
        --fashion F.npz --cifar C.npz --pfl ENV/bin/python --jax ENV/bin/python'
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from workloads import CORES, WORKLOADS

HERE = Path(__file__).parent


class Contender:
    def __init__(self, command: list[str], home: str, target: float | None) -> None:
        self._target, self.reached = target, 0.0
        reading, writing = os.pipe()
        self._started = time.perf_counter()
        quiet = {"HOME": home, "FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            text=True,
            pass_fds=[writing],
            env={**os.environ, **quiet, "RACE_ANSWERS": str(writing)},
            start_new_session=True,
        )
        os.close(writing)
        self._answers, self.megabytes = os.fdopen(reading), 0.0
        self._family = [psutil.Process(self._process.pid)]

    def warm_up(self) -> None:
        self.answer()
        self.ask("round")
        self.first_round = self._spent = time.perf_counter() - self._started
        self._note_target()
        self._pause()

    def turn(self, word: str) -> float:
        """It is stopped between turns, so that its idle threads take nothing from the others."""
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        time.sleep(0.1)
        answer = self.ask(word)
        if word == "round":
            self._spent += answer
            self._note_target()
        self._pause()
        return answer

    def ask(self, word: str) -> float:
        print(word, file=self._process.stdin, flush=True)
        return self.answer()

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family += self._family[0].children(recursive=True)
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self._process.wait()

    def _note_target(self) -> None:
        """Scoring is off the clock."""
        if self._target and not self.reached and self.ask("accuracy") >= self._target:
            self.reached = self._spent

    def answer(self) -> float:
        if not (line := self._answers.readline()):
            self._log.seek(0)
            sys.exit(f"{self._process.args} failed:\n{self._log.read()[-4000:]}")
        return float(line)

    def _pause(self) -> None:
        """Also notes the memory: of all its processes now, or the most that one ever had."""
        parent = psutil.Process(self._process.pid)
        self._family, now, peaks = [parent, *parent.children(recursive=True)], 0, [0]
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess, OSError, IndexError):
                process.suspend()
                now += process.memory_full_info().pss
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks.append(1024 * int(status.partition("VmHWM:")[2].split()[0]))
        self.megabytes = max(self.megabytes, now / 2**20, max(peaks) / 2**20)


def commands(given: argparse.Namespace, model: str) -> dict[str, list[object]]:
    ours = ("fedweave",) if given.gpu else ("fedweave", "stock_tff")
    found = {name: [sys.executable, HERE / "on_tensorflow.py", name] for name in ours}
    pfl = [given.pfl, HERE / "on_pfl.py"]
    if given.pfl and given.gpu:  # each of these settings was the fastest on some workload
        pfl += ["--precision", "tf32"]
        found["pfl, one compiled process"] = [*pfl, "--compile", "threads"]
        found["pfl, several processes"] = [*pfl, "--processes", min(CORES, 10), "processes"]
    elif given.pfl:
        found["pfl, one process"] = [*pfl, "threads"]
        found["pfl, a process a core"] = [*pfl, "processes"]
    if given.flower:
        found["Flower"] = [given.flower, HERE / "on_flower.py"]
    if given.jax and model == "mlp":
        found["JAX"] = [given.jax, HERE / "on_jax.py"]
    return {name: words for name, words in found.items() if name not in given.without}


def race(name: str, given: argparse.Namespace) -> None:
    work, contenders = WORKLOADS[name], {}
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes for clouds
        for title, words in commands(given, work.model).items():
            command = [*map(str, words), name, vars(given).get(work.data) or ""]
            contenders[title] = Contender(command, home, work.target)
            stack.callback(contenders[title].close)
            contenders[title].warm_up()
        turns = [
            {n: contender.turn("round") for n, contender in contenders.items()}
            for _ in range(work.rounds)
        ]
        for title, contender in contenders.items():
            median = statistics.median(turn[title] for turn in turns[1:])
            ratio = statistics.median(turn[title] / turn["fedweave"] for turn in turns[1:])
            reached = f"{contender.reached:.1f}" if contender.reached else ""
            times = f"{median:.4f} | {ratio:.2f}× | {contender.first_round:.1f} | {reached}"
            rest = f"{contender.megabytes:,.0f} | {contender.turn('accuracy'):.1%}"
            print(f"| {name} | {title} | {times} | {rest} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    for flag in ("--fashion", "--cifar"):
        parser.add_argument(flag, help="an .npz with x_train, y_train, x_test and y_test")
    for flag in ("--pfl", "--flower", "--jax"):
        parser.add_argument(flag, help="the Python of its environment")
    parser.add_argument("--gpu", action="store_true", help="race on the first GPU, with TF32")
    parser.add_argument("--without", nargs="+", default=(), help="contenders to leave out")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or stopped contenders would stay
    if arguments.gpu:
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
        os.environ["RACE_ON_GPU"] = "1"
    for data in {WORKLOADS[name].data for name in arguments.workloads} - {"table"}:
        if not vars(arguments)[data]:
            print(f"Without --{data} its images are made up, so their accuracy means nothing.")
    print("| workload | contender | round, s | ratio | first, s | to target, s | MB | accuracy |")
    print("|---" * 8 + "|")
    for workload in arguments.workloads:
        race(workload, arguments)
