"""Makes the tables of docs/results.md from real runs. Finished runs in --out are not repeated.

Each table follows a comment with the command that prints it. Name benchmarks to renew only theirs:

    python benchmarks/results.py [papers.py ...] --data FOLDER --out runs
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "results.md"
TABLE = re.compile(r"<!-- (\w+\.py) (.*) -->\n\n((?:\|.*\n)*)")


def renewed(found: re.Match[str], given: argparse.Namespace) -> str:
    script, stage, _ = found.groups()
    if given.benchmarks and script not in given.benchmarks:
        return found[0]
    folders = "--data", given.data, "--out", given.out
    command = [sys.executable, HERE / script, *stage.split(), *folders]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return f"<!-- {script} {stage} -->\n\n{table.strip()}\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="*")
    parser.add_argument("--out", required=True)
    parser.add_argument("--data", required=True, help="holds the files that the scripts name")
    arguments = parser.parse_args()
    PAGE.write_text(TABLE.sub(lambda found: renewed(found, arguments), PAGE.read_text()))
