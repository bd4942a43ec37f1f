import csv
import json
import shutil

import numpy as np
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.sites.message_log import MessageLog, content_file
from support import files
from tff_algos.runtime.backends.sites import wire
from tfx_artifacts.store import folders


def new_state(folder):
    folders.write_manifest(folder, "site", {"site": "a", "secret": "s", "earlier_secrets": []})
    return folder


def send(log, count, size=10, run="r1"):
    for number in range(count):
        content = wire.encode({"answer": {"masked": np.full(size, number, np.uint8), "key": b"k"}})
        log.add("pass", "=round", run, f"the run {run}", content)


@pytest.fixture
def state(tmp_path):
    send(log := MessageLog(new_state(tmp_path / "state"), 10), 4)
    send(log, 2, run="r2")
    return tmp_path / "state"


def edit_lines(state, change):
    lines = (state / "messages.csv").read_bytes().splitlines(keepends=True)
    (state / "messages.csv").write_bytes(b"".join(change(lines)))


def test_the_contents_come_out_by_run_in_files_that_numpy_and_an_editor_open(state, tmp_path):
    result = pipelines.audit(state, out=tmp_path / "out", run="r2")
    assert result["intact"] and [run["messages"] for run in result["runs"]] == [2]
    *_, row = files.read_csv(tmp_path / "out" / "messages.csv")
    assert (row["number"], row["run"], row["subject"]) == ("6", "r2", "'=round")
    answer = json.loads((tmp_path / "out" / row["file"]).read_text())["message"]["answer"]
    assert np.load(tmp_path / "out" / answer["masked"]).tolist() == [1] * 10


TAMPERING = {
    "Entry 3 has been changed": lambda s: edit_lines(
        s, lambda lines: [*lines[:3], lines[3].replace(b"r1", b"r2"), *lines[4:]]
    ),
    "Entry 3 is missing": lambda s: edit_lines(s, lambda lines: lines[:3] + lines[4:]),
    "Entry 1 is missing": lambda s: edit_lines(s, lambda lines: lines[:1] + lines[2:]),
    "entries 5 to 6 are missing": lambda s: edit_lines(s, lambda lines: lines[:-2]),
    "Line 3 of messages.csv is no entry": lambda s: edit_lines(
        s, lambda lines: [*lines[:2], b"x\n", *lines[2:]]
    ),
    "entries 1 to 6 are missing": lambda s: (s / "messages.csv").unlink(),
    "content of entry 2 has been changed": lambda s: content_file(s, 2).write_bytes(b"other"),
    "content of entry 2 is missing": lambda s: content_file(s, 2).unlink(),
    "messages.head is missing": lambda s: (s / "messages.head").unlink(),
}


@pytest.mark.parametrize("fault", TAMPERING)
def test_an_edited_or_deleted_entry_is_found_also_after_a_restart(state, fault, capsys):
    TAMPERING[fault](state)
    assert main(["audit", str(state)]) == 1 and fault in capsys.readouterr().out
    send(MessageLog(state, 10), 1)
    assert not pipelines.audit(state)["intact"]


def test_a_log_that_is_written_anew_fails_against_the_coordinators_head(state):
    head = pipelines.audit(state)["head"]
    assert pipelines.audit(state, head=head)["intact"]
    shutil.rmtree(state)
    send(MessageLog(new_state(state), 10), 8)
    assert pipelines.audit(state)["intact"]
    assert pipelines.audit(state, head=head)["faults"] == [
        "Entry 6 is not the one that --head names."
    ]


def test_a_crash_in_the_middle_of_an_entry_is_no_fault(state):
    head = (state / "messages.head").read_bytes()
    send(MessageLog(state, 10), 1)
    (state / "messages.head").write_bytes(head)
    edit_lines(state, lambda lines: [*lines, b"2027-01-01T00:00,pa"])
    assert pipelines.audit(state)["intact"]
    send(MessageLog(state, 10), 1)
    assert pipelines.audit(state)["intact"] and pipelines.audit(state)["messages"] == 8


def test_the_log_stays_within_its_size_and_large_updates_push_out_no_small_answer(tmp_path):
    state = new_state(tmp_path)

    def size():
        return sum(file.stat().st_size for file in state.rglob("*") if file.is_file())

    send(log := MessageLog(state, 2), 1)
    send(log, 10, size=300_000)
    send(log, 1, size=2_000_000)  # which is larger than the log
    result = pipelines.audit(state)
    assert result["intact"] and result["dropped"] == {"entries": 0, "contents": 11}
    assert content_file(state, 1).exists() and size() < 2 * 2**20
    assert all(len(row["sha256"]) == 64 for row in files.read_csv(state / "messages.csv"))

    send(MessageLog(state, 0.1), 250)
    result = pipelines.audit(state)
    assert result["intact"] and result["dropped"]["entries"] > 100 and size() < 0.1 * 2**20


def test_an_earlier_releases_log_is_chained_whole(tmp_path):
    state = new_state(tmp_path)
    earlier = [["time", "kind", "subject", "bytes"], ["2026-12-01T10:00:00", "pass", "round", "7"]]
    with (state / "messages.csv").open("w", newline="") as file:
        csv.writer(file).writerows(earlier)
    assert pipelines.audit(state)["intact"] and pipelines.audit(state)["messages"] == 1
    send(MessageLog(state, 10), 1)
    first, second = files.read_csv(state / "messages.csv")
    assert [*first.values()][:4] == earlier[1] and second["previous"] == first["hash"]
    assert pipelines.audit(state)["intact"]
