"""An ordinary FLARE system on loopback, which runs a fedweave job and FLARE's own FedAvg."""

import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api.flare_api import new_secure_session
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.signature import SignatureBuilder
from nvflare.lighter.impl.static_file import StaticFileBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner

from support.network import fedweave, summary_of

ADMIN, SERVER = "admin@example.org", "localhost"
ALLOWED = ["pipelines.sites.job_components.", "flare_client.", "nvflare.app_common."]


def flare_rounds(out: Path, files: Mapping[str, Path]) -> Iterator[tuple[str, float]]:
    """Yields each job's median seconds a round."""
    kits = _provision(out, files)
    words = f"job --out {out / 'job'} --sites {','.join(files)} --method fedavg --rounds 40"
    fedweave(out / "job.log", *words.split()).finish()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_party(kits / SERVER, "server"))
        for site in files:
            stack.enter_context(_party(kits / site, "client", f"uid={site}"))
        session = new_secure_session(ADMIN, str(kits / ADMIN), timeout=300)
        stack.callback(session.close)

        def run(job: Path) -> None:
            name = session.submit_job(str(job))
            while not (status := session.get_job_meta(name)["status"]).startswith("FINISHED"):
                time.sleep(2)
            if status != "FINISHED:COMPLETED":
                sys.exit(f"{job} is {status}: see the logs under {kits}")

        run(out / "job")
        yield "fedweave's job", summary_of(out / "server" / "runs" / "job")["seconds_per_round"]
        for name, interval in {"default": None, "polling every 0.01 s": 0.01}.items():
            run(job := _fedavg_job(out / f"fedavg-{interval}", files, interval))
            times = json.loads((job / "a.json").read_text())[1:]
            gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
            yield f"FLARE's FedAvg, {name}", statistics.median(gaps)


def _provision(out: Path, files: Mapping[str, Path]) -> Path:
    members: list[dict[str, Any]] = [{"name": site, "type": "client"} for site in files]
    members.append({"name": SERVER, "type": "server", "fed_learn_port": 8102})
    members.append({"name": ADMIN, "type": "admin", "role": "project_admin"})
    members = [{**member, "org": "example"} for member in members]
    project = prepare_project({"api_version": 3, "name": "flare", "participants": members})
    builders = [WorkspaceBuilder(), StaticFileBuilder("config"), CertBuilder(), SignatureBuilder()]
    with contextlib.redirect_stdout(sys.stderr):
        Provisioner(str(out), builders).provision(project)
    kits = out / "flare" / "prod_00"
    settings = {site: f'input = "{files[site]}"\nstate = "{out / site}"' for site in files}
    for party, text in {**settings, SERVER: f'folder = "{out / "server"}"'}.items():
        local = kits / party / "local"
        (local / "fedweave.toml").write_text(text)
        default = (local / "resources.json.default").read_text()
        resources = json.loads(default.replace("/tmp/nvflare", str(out / "storage")))
        resources["class_allow_list"] += ALLOWED
        (local / "resources.json").write_text(json.dumps(resources))
    return kits


@contextlib.contextmanager
def _party(kit: Path, role: str, *settings: str) -> Iterator[None]:
    """Runs what the kit's `sub_start.sh` runs."""
    command = [sys.executable, "-m", f"nvflare.private.fed.app.{role}.{role}_train", "-m", kit]
    command += ["-s", f"fed_{role}.json", "--set", "secure_train=true", "org=example", *settings]
    path = os.pathsep.join(map(str, [Path(__file__).parent, Path(__file__).parents[2]]))
    with (kit / "output.log").open("w") as log:
        process = subprocess.Popen(
            [*command, "config_folder=config"],
            env={**os.environ, "PYTHONPATH": path},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def _fedavg_job(job: Path, files: Mapping[str, Path], interval: float | None) -> Path:
    arguments = {"num_clients": len(files), "num_rounds": 30 if interval else 10}
    arguments |= {"persistor_id": "", "save_filename": str(job / "model")}
    arguments |= {"task_check_period": interval} if interval else {}
    workflow = {"id": "fedavg", "path": "nvflare.app_common.workflows.fedavg.FedAvg"}
    given = {"images": str(next(iter(files.values())).parent), "times": str(job)}
    client = {"tasks": ["train"], "executor": {"path": "flare_client.Mlp", "args": given}}
    contents = {
        "meta.json": {"deploy_map": {"app": ["@ALL"]}, "min_clients": len(files)},
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "server": {"task_request_interval": interval} if interval else {},
            "workflows": [{**workflow, "args": arguments}],
        },
        "app/config/config_fed_client.json": {"format_version": 2, "executors": [client]},
    }
    (job / "app" / "config").mkdir(parents=True)
    for name, content in contents.items():
        (job / name).write_text(json.dumps(content))
    return job
