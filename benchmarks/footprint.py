"""What fedweave takes from a machine: memory over 1,000 rounds, connections and processes.

    python benchmarks/footprint.py memory --digits examples/pipelines/digits.npz --out DIR
    python benchmarks/footprint.py commands --digits examples/pipelines/digits.npz --out DIR

`commands` needs strace. It lists every IP address that a command, or any process that it starts,
binds, connects or sends to, and counts the processes that outlive it.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import FEDWEAVE, header, partitioned, row, run_stage

TINY = "--model mlp-8 --pretrain_steps 10 --local_epochs 1 --clients_per_round 4"
METHOD_FLAGS = {
    "ddome": "",
    "takfl": "--prototypes mlp-4,mlp-8 --lambdas 1,2",
    "lss": "--validate_every 10 --pool_size 2",
    "pfedmoe": "--architectures mlp-8",
}
COMMANDS = f"""
partition digits.npz --out data --clients 10
inspect data
models
doctor
train data --out run --method fedavg --rounds 2 --noise_multiplier 1 --secure_sum {TINY}
evaluate run
report run
train data --out personal --method pfedmoe --architectures mlp-8 --rounds 1 {TINY}
join personal digits.npz --out joined
sweep data --out sweep --method fedavg --over learning_rate=0.1,0.2 --rounds 1 {TINY}
compare data --out comparison --methods fedavg,fedprox --seeds 1 --rounds 1 {TINY}
export personal --out own --client client-00
export run --out model
predict model digits.npz --out predictions.csv
merge --base a.keras a.keras --out merged.keras
run pipeline.toml --out pipeline
bless pipeline/model data --floor 0
push pipeline/model --to pipeline/serving
rollback pipeline/serving
lineage pipeline/model
serve model --rest_api_port 18501 --port 18500
demo --out demo
"""
PIPELINE = """
[partition]
input = "digits.npz"
clients = 10
[train]
method = "fedavg"
rounds = 1
"""
MODEL = "import keras; keras.Sequential([keras.Input([2]), keras.layers.Dense(2)]).save('a.keras')"


def memory(digits: Path, out: Path) -> None:
    """Prints each method's resident memory at three of 1,000 rounds."""
    data, marks = partitioned(digits, out / "data", clients=15), (100, 500, 900)
    header("method", *(f"MB at round {mark}" for mark in marks))
    for method, flags in METHOD_FLAGS.items():
        words = f"--method {method} --rounds 1000 {TINY} {flags}".split()
        line = [FEDWEAVE, "train", data, "--out", out / f"long-{method}", *words]
        with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            resident = {
                int(match[1]): _resident_megabytes(process.pid)
                for text in process.stderr or ()
                if (match := re.match(rb"Round (\d+) of", text))
            }
        row(method, *(resident[mark] for mark in marks))


def _resident_megabytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) >> 10


def commands(digits: Path, out: Path) -> None:
    """Lists each command's network addresses, and counts the processes that it leaves."""
    (here := out.resolve() / "commands").mkdir()
    shutil.copy(digits, here / "digits.npz")
    (here / "pipeline.toml").write_text(PIPELINE)
    subprocess.run([sys.executable, "-c", MODEL], cwd=here, check=True, capture_output=True)
    header("command", "status", "addresses", "processes left")
    for words in map(str.split, COMMANDS.strip().splitlines()):
        strace = ["strace", "-f", "-q", "--seccomp-bpf", "-o", "trace"]
        strace += ["-e", "trace=execve,bind,connect,sendto,sendmsg,sendmmsg"]
        ending = ["timeout", "--foreground", "--preserve-status", "20"] * (words[0] == "serve")
        line = [*strace, *ending, FEDWEAVE, *words]
        done = subprocess.run(line, cwd=here, capture_output=True, text=True, timeout=900)
        trace = (here / "trace").read_text()
        addresses = {
            f"{call} {host}:{port}"
            for call, port, host in re.findall(r'(\w+)\(\d.*?_port=htons\((\d+)\).*?"(.*?)"', trace)
        }
        afterwards = re.split(rf"(?m)^{trace.split()[0]} +\+\+\+.*\n", trace)[-1]
        left = {text.split()[0] for text in afterwards.splitlines()}
        status = done.stderr.splitlines()[-1] if done.returncode else 0
        row(words[0], status, ", ".join(sorted(addresses)) or "none", len(left))


if __name__ == "__main__":
    run_stage(__doc__, memory, commands)
