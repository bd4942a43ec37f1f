"""A federation's year, as docs/operating.md tells it: `python -m support.a_year FOLDER`.

Each site has a network of its own. Each step asserts what must hold, and no site is restarted.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import socketserver
import sys
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

import numpy as np
from sklearn import metrics

import pipelines
from pipelines.sites import certificates, coordinator, transport
from support import files, network
from support.network import Federation, Process

FOUNDERS = ("north", "south", "east")
TRAINING = "--method fedavg --model linear"
PIPELINE = """
kit = "kits/coordinator"
out = "monthly"
[train]
method = "fedavg"
model = "linear"
rounds = 4
[export]
threshold = "recall=0.9"
[bless]
metric = "auc"
tolerance = 0.05
"""
PROXY_PORT = 3128


def write_patients(folder, site, count):
    """A larger count gives the same rows, and more."""
    rows = files.clinic_rows(count, seed=sum(site.encode()))
    return files.write_csv(folder / f"{site}.csv", [row[1:] for row in rows])


class Year(Federation):
    def command(self, line, status=0):
        """Runs a command at the coordinator, and returns its output."""
        (log := self.folder / "command.log").unlink(missing_ok=True)
        process = network.fedweave(log, *line.split())
        self.wait(process.has_ended)
        assert process.status == status, f"{line}:\n{log.read_text()[-2500:]}"
        return log.read_text()

    def result(self, line):
        return json.loads(self.command(f"{line} --json").splitlines()[-1])

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        self.wait(lambda: time.sleep(0.2) or condition() or time.monotonic() > deadline)
        assert condition(), pipelines.status(self.kit)

    def sites(self):
        return pipelines.status(self.kit)["sites"]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def intrude(self, name, kit):
        """Starts one more site process, at the coordinator's machine."""
        words = "site", kit, "north.csv", "--state", f"{name}-state", "--label", "outcome"
        self.callback((process := network.fedweave(Path(f"{name}.log"), *words)).kill)
        return process


def three_sites_train(year):
    said = year.command(f"train kits/coordinator --out first {TRAINING} --rounds 2")
    assert re.search(r"^\d{4}-\d\d-\d\dT.* of north, south, east, the .* in 19 days", said, re.M)
    assert "--renew north" in year.log("north")
    assert year.result("run monthly.toml")["blessed"]
    status = year.result("status kits/coordinator")
    assert [site["online"] for site in status["sites"].values()] == [True] * 3
    assert [(run["state"], run["round"]) for run in status["runs"]] == [
        ("finished", 2),
        ("finished", 4),
    ]
    assert pipelines.status("north")["healthy"]


def a_fourth_validates_through_its_proxy(year):
    year.command("provision --out kits --add west")
    year.processes["proxy"] = Process(Path("proxy.log"), serve_proxy)
    with mock.patch.dict(os.environ, HTTPS_PROXY=f"http://{network.HOST}:{PROXY_PORT}"):
        year.add("west", write_patients(year.folder, "west", 300))
    scored = year.result("evaluate monthly/serving kits/coordinator --sites west")
    assert "CONNECT" in year.log("proxy")
    year.command("predict monthly/serving west.csv --out west-answers.csv --probabilities")
    truth = np.array([row["outcome"] for row in files.read_csv(Path("west.csv"))])
    answers = files.read_csv(Path("west-answers.csv"))
    chances = [float(row["probability_ill"]) for row in answers]
    west, pooled = scored["clients"]["west"], scored["protocols"]["unseen_clients"]["pooled"]
    assert [*scored["clients"]] == ["west"] and west["examples"] == len(truth)
    np.testing.assert_allclose(
        [west["accuracy"], west["auc"], pooled["average_precision"]],
        [
            np.mean(truth == [row["label"] for row in answers]),
            metrics.roc_auc_score(truth == "ill", chances),
            metrics.average_precision_score(truth == "ill", chances),
        ],
        atol=1e-3,
    )
    assert pipelines.lineage("monthly/serving")["sites"] == sorted(FOUNDERS)


def one_site_and_the_coordinator_renew(year):
    old = shutil.copytree(year.kit_of("north"), "old-kit")
    year.command("provision --out kits --renew north,coordinator")
    year.until(lambda: year.sites()["north"]["has_newer_kit"])
    assert year.sites()["north"]["online"]
    year.install_kit("north")
    year.until(lambda: not year.sites()["north"]["has_newer_kit"])
    (notice,) = pipelines.status(year.kit)["notices"]
    assert notice.endswith("--renew south,east`.")

    twin, outdated = year.intrude("twin", year.kit_of("north")), year.intrude("outdated", old)
    year.command("train kits/coordinator --out first --resume --rounds 3")
    year.until(twin.has_ended)
    assert twin.status == 2 and "is connected with the same kit" in year.log("twin")
    year.until(lambda: "its kit has been replaced" in year.log("outdated"))
    outdated.kill()
    assert network.summary_of(Path("first"))["sites"]["names"] == [*FOUNDERS]


def links_fail_and_say_why(year):
    year.set_link("east", "down")
    year.command("provision --out elsewhere --sites north --host nowhere.invalid")
    lost = year.intrude("lost", "elsewhere/sites/north")
    year.until(lambda: "silent" in (year.sites()["east"]["problem"] or ""))
    year.until(lambda: not pipelines.status("east")["healthy"])
    year.until(lambda: "nowhere.invalid does not resolve" in year.log("lost"))
    lost.kill()
    year.set_link("east", "up")
    year.until(lambda: year.sites()["east"]["online"])


def rows_are_added_and_the_model_is_retrained_and_served(year):
    write_patients(year.folder, "south", 500)
    result = year.result("run monthly.toml")
    assert {stage["state"] for stage in result["stages"].values()} == {"done"}
    again = year.result("run monthly.toml")
    assert {stage["state"] for stage in again["stages"].values()} == {"up to date"}
    assert result["verdict"]["against"]["version"] == "1"
    year.processes["serve"] = network.fedweave(Path("serve.log"), "serve", "monthly/serving")

    def served():
        with contextlib.suppress(OSError):
            return json.load(urllib.request.urlopen("http://127.0.0.1:8501/v1/models/default"))
        return None

    year.until(served)
    assert served()["model_version_status"][0]["version"] == "2"


def one_site_withdraws(year):
    west = year.processes.pop("west")
    affected = year.result("revoke kits/coordinator west")["affected"]
    assert [entry["kind"] for entry in affected] == ["run", "export", "served"]
    assert affected[-1]["path"].endswith("serving/2")
    year.until(west.has_ended)
    assert west.status == 2 and "revoked" in year.log("west")
    assert pipelines.lineage("monthly/serving")["withdrawn"] == ["west"]
    assert pipelines.lineage("monthly/serving/1")["withdrawn"] == []
    line = f"train kits/coordinator --out next {TRAINING} --init {affected[0]['path']}"
    assert "--allow_withdrawn" in year.command(line, status=2)

    log = pipelines.audit("west", head=year.sites()["west"]["audit"])
    assert log["intact"] and any("scoring the model" in run["purpose"] for run in log["runs"])


def serve_proxy():
    class Tunnel(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            print(request := self.rfile.readline().decode(), flush=True)
            while self.rfile.readline().strip():
                pass
            host, port = request.split()[1].split(":")
            far = socket.create_connection((host, int(port)))
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pump, args=(self.connection, far), daemon=True).start()
            pump(far, self.connection)

    def pump(source, target):
        with contextlib.suppress(OSError):
            while content := source.recv(2**16):
                target.sendall(content)
            target.shutdown(socket.SHUT_RDWR)

    socketserver.ThreadingTCPServer((network.HOST, PROXY_PORT), Tunnel).serve_forever()


STEPS = [
    three_sites_train,
    a_fourth_validates_through_its_proxy,
    one_site_and_the_coordinator_renew,
    links_fail_and_say_why,
    rows_are_added_and_the_model_is_retrained_and_served,
    one_site_withdraws,
]

if __name__ == "__main__":
    network.isolate()
    os.chdir(here := Path(sys.argv[1]))
    transport.BEAT_SECONDS, transport.SILENCE_SECONDS, coordinator._PROBE_SECONDS = 0.5, 8, 8
    Path("monthly.toml").write_text(PIPELINE)
    with mock.patch.object(certificates, "VALID_DAYS", 20):  # as if 340 days had passed
        pipelines.provision("kits", sites=FOUNDERS, host=network.HOST)
    patients = {site: write_patients(here, site, 400) for site in FOUNDERS}
    with Year(here, patients, "--label outcome") as year:
        for step in STEPS:
            started = time.monotonic()
            step(year)
            print(f"{step.__name__}: {time.monotonic() - started:.0f} s")
        assert [year.log(site).count(" holds ") for site in FOUNDERS] == [1, 1, 1]
        assert not any(year.processes[name].has_ended() for name in ("coordinator", *FOUNDERS))
