"""Makes the tables of docs/results.md from real runs. Finished runs in --out are not repeated.

Each table follows a comment with the command that prints it. Name benchmarks to renew only theirs:

    python benchmarks/results.py [lss_accuracy.py ...] --out runs --fashion F.npz --mnist M.npz \\
        --heart H.csv --cifar100 C.npz --schools S.csv --yeast Y.csv --data FOLDER
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "results.md"
TABLE = re.compile(r"<!-- (\w+\.py) (.*) -->\n\n((?:\|.*\n)*)")
FILES = {  # that each benchmark takes
    "adaptation.py": "--data {data}",
    "papers.py": "--data {data}",
    "zero_shot.py": "--data {data}",
    "ddome_accuracy.py": "--fashion {fashion}",
    "lss_accuracy.py": "--fashion {fashion} --mnist {mnist}",
    "pfedmoe_accuracy.py": "--fashion {fashion} --mnist {mnist} --heart {heart}",
    "task_accuracy.py": "--schools {schools} --yeast {yeast}",
    "takfl_accuracy.py": "--fashion {fashion} --cifar100 {cifar100}",
}


def renewed(found: re.Match[str], given: argparse.Namespace) -> str:
    script, stage, _ = found.groups()
    if given.benchmarks and script not in given.benchmarks:
        return found[0]
    files = [word.format(**vars(given)) for word in FILES[script].split()]
    command = [sys.executable, HERE / script, *stage.split(), *files, "--out", given.out]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return f"<!-- {script} {stage} -->\n\n{table.strip()}\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="*")
    parser.add_argument("--out", required=True)
    parser.add_argument("--data", default=".", help="holds the files that zero_shot.py names")
    for file in (
        "fashion.npz",
        "mnist.npz",
        "cifar100.npz",
        "heart.csv",
        "schools.csv",
        "yeast.csv",
    ):
        parser.add_argument(f"--{Path(file).stem}", default=file)
    arguments = parser.parse_args()
    PAGE.write_text(TABLE.sub(lambda found: renewed(found, arguments), PAGE.read_text()))
