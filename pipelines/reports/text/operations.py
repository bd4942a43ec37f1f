"""Prints what operators ask for: `status`, `audit`, and the models that a withdrawal affects."""

from collections.abc import Iterable
from typing import Any

from rich.filesize import decimal

from pipelines.reports.documents import say, table
from pipelines.reports.text.coverage import listed
from pipelines.reports.text.figures import counted

_MOST_RUNS = 10


def show_status(status: dict[str, Any]) -> None:
    (_show_site if "site" in status else _show_federation)(status)
    for notice in status["notices"]:
        say(notice)


def _show_site(status: dict[str, Any]) -> None:
    site = f"The site {status['site']}"
    if not status["time"]:
        say(f"{site} has not reported yet. Start it with `fedweave site`.")
        return
    if not status["running"]:
        say(f"{site} is not running, or can't write. It last reported at {_time(status['time'])}.")
    elif status["connected"]:
        say(f"{site} is connected to the coordinator at {status['coordinator']}.")
    else:
        where = f"the coordinator at {status['coordinator']}"
        say(f"{site} is waiting for {where}: {status['waiting_because']}.")
    if status["problem"]:
        say(f"It can't take part: {status['problem']}.")
    say(f"Its certificate ends on {status['certificate_ends'][:10]}.")


def _show_federation(status: dict[str, Any]) -> None:
    own, sites = status["coordinator"], status["sites"]
    if own["online"]:
        ends = f"Its certificate ends on {own['certificate_ends'][:10]}."
        say(f"The coordinator at {own['address']} is up, with fedweave {own['version']}. {ends}")
    else:
        say(f"The coordinator at {own['address']} does not answer: {own['problem']}.")
    header = ["site", "state", "version", "last seen", "certificate ends", "audit log"]
    rows = [
        [
            name,
            "revoked" if site["revoked"] else "online" if site["online"] else "offline",
            site["version"] or "",
            "now" if site["online"] else _time(site["last_seen"]),
            site["certificate_ends"][:10],
            site["audit"] or "",
        ]
        for name, site in sites.items()
    ]
    table(header, rows, left=len(header))
    for name, site in ((name, site) for name, site in sites.items() if not site["revoked"]):
        if site["problem"]:
            say(f"{name}: {site['problem']}.")
        if site["has_newer_kit"]:
            say(f"{name} has not connected with its renewed kit yet.")
    if runs := status["runs"][-_MOST_RUNS:]:
        rows = [
            [
                run["path"],
                run["run_id"],
                run["method"],
                run["state"],
                "{round} of {rounds}".format(**run),
            ]
            for run in runs
        ]
        table(["run", "id", "method", "state", "round"], rows, left=4)
    if more := len(status["runs"]) - len(runs):
        say(f"--json also lists {counted(more, 'earlier run')}.")
    if command := status["command"]:
        waiting = f" It waits for {command['waiting_for']}." if "waiting_for" in command else ""
        say(f"A command is using the sites for {command.get('purpose', 'its start')}.{waiting}")


def show_audit(audit: dict[str, Any]) -> None:
    runs = audit["runs"]
    rows = [
        [_time(run["first"]), run["run"], run["purpose"] or "(not recorded)", *_counts(run)]
        for run in runs
    ]
    say(f"{audit['site']} has sent {counted(audit['messages'], 'message')}.")
    if runs:
        table(["from", "run", "for", "messages", "size"], rows, left=3)
    if len(runs) == 1:
        kinds = [[kind, *_counts(counts)] for kind, counts in runs[0]["kinds"].items()]
        table(["kind", "messages", "size"], kinds)
    if without := audit["dropped"]["contents"]:
        say(f"For {counted(without, 'message')}, the log has the entry but not the content.")
    if dropped := audit["dropped"]["entries"]:
        say(f"The log no longer has its first {counted(dropped, 'line')}, only their last hash.")
    if audit["out"]:
        say(f"The contents are in {audit['out']}, listed in its messages.csv.")
    if audit["intact"]:
        say("The log is intact." + f" Its last entry is {audit['head']}." * bool(audit["head"]))
    else:
        say("The log is NOT intact:", *(f"  {fault}" for fault in audit["faults"]))


def _counts(counts: dict[str, Any]) -> list[str]:
    return [f"{counts['messages']:,}", decimal(counts["bytes"])]


def _time(iso: str | None) -> str:
    return f"{iso[:10]} {iso[11:19]} UTC" if iso else "never"


def show_revocation(revocation: dict[str, Any]) -> None:
    if not (affected := revocation["affected"]):
        say(f"The coordinator knows of no model that has learnt from {revocation['site']}.")
        return
    say(f"These have learnt from the rows of {revocation['site']}:")
    show_register(affected)
    say("They are left as they are. Train a new model, and replace any that is served.")


def show_register(entries: Iterable[dict[str, Any]]) -> None:
    rows = [
        [
            entry["kind"],
            entry["path"] + " (moved or removed)" * (not entry["exists"]),
            listed(entry["sites"]),
            listed(entry["withdrawn"]),
        ]
        for entry in entries
    ]
    if rows:
        table(["kind", "path", "learnt from", "withdrawn"], rows, left=4)
    else:
        say("The coordinator knows of no model yet.")
