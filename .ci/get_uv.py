"""Prints the path of uv, fetching it into .tools/ if need be. Runs on any Python 3."""

import io
import shutil
import subprocess
import sys
import tarfile
import urllib.request
from pathlib import Path

VERSION = "0.13.15"
BUILD = "uv-x86_64-unknown-linux-gnu"
TOOLS = Path(__file__).resolve().parent.parent / ".tools"
UV = TOOLS / "bin" / "uv"


def _python(*arguments: str) -> bool:
    return (
        subprocess.call(list(arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) == 0
    )


def _with_pip(python: str = sys.executable) -> None:
    # The wheel holds only a binary, so the Python version that it asks for does not matter.
    options = ["--ignore-requires-python", "--only-binary=:all:", "--upgrade", "--target"]
    _python(python, "-m", "pip", "install", *options, str(TOOLS), "uv==" + VERSION)


def _with_venv() -> None:
    python = str(TOOLS / "venv" / "bin" / "python")
    if _python(sys.executable, "-m", "venv", str(TOOLS / "venv")):
        _python(python, "-m", "pip", "install", "--upgrade", "pip")
        _with_pip(python)


def _from_release() -> None:
    # Debian's and Ubuntu's bare Python has neither pip nor venv.
    url = "https://github.com/astral-sh/uv/releases/download/" + VERSION + "/" + BUILD + ".tar.gz"
    try:
        download = urllib.request.urlopen(url, timeout=60).read()
    except OSError:
        return
    with tarfile.open(fileobj=io.BytesIO(download)) as archive:
        UV.parent.mkdir(parents=True, exist_ok=True)
        UV.write_bytes(archive.extractfile(BUILD + "/uv").read())
    UV.chmod(0o755)


def main() -> None:
    if shutil.which("uv"):
        print(shutil.which("uv"))
        return
    for fetch in (_with_pip, _with_venv, _from_release):
        if not UV.exists():
            fetch()
    if not UV.exists():
        sys.exit("Could not fetch uv. Check the network, or put uv on PATH, and run make again.")
    print(UV)


if __name__ == "__main__":
    main()
