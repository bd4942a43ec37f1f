import contextlib
import gc
import threading
import types
import weakref

from pipelines.sites.session import Session, Wait
from tff_algos.runtime.backends.sites import wire


class Link:
    def __init__(self, present):
        self.present, self.progress = present, {}

    def why_late(self, site):
        return "it is offline"

    def ask(self, site, content, seconds, stop):
        return wire.encode({"answer": site}) if site in self.present else None


def test_work_goes_on_without_a_site_until_it_is_back():
    link = Link({"a", "b"})
    with contextlib.closing(Session(link, ["a", "b", "c"], 2, 0.01)) as session:
        session.wait = Wait.FOR_MINIMUM
        assert sorted(session.ask_all("ping", None)) == ["a", "b"]
        assert session.missing() == {"c"}
        link.present = {"a", "c"}  # now the minimum needs it
        assert sorted(session.ask_all("ping", None)) == ["a", "c"]
        assert session.missing() == {"b"}


def test_sites_that_were_not_asked_do_not_count_towards_the_minimum():
    link, ping = Link({"a", "c", "d"}), lambda ask: ask("ping", None)
    with contextlib.closing(Session(link, ["a", "b", "c", "d"], 2, 0.01)) as session:
        session.wait = Wait.FOR_PRESENT
        assert session.gather({"b": ping}) == {}  # scores go on without it
        session.wait = Wait.FOR_MINIMUM
        threading.Timer(0.5, link.present.add, "b").start()
        assert sorted(session.gather({"a": ping, "b": ping})) == ["a", "b"]


def test_answers_are_in_the_order_of_the_sites_however_they_arrive():
    link = Link({"b"})
    with contextlib.closing(Session(link, ["a", "b"], 2, 1)) as session:
        threading.Timer(0.2, link.present.add, "a").start()
        assert [*session.ask_all("ping", None)] == ["a", "b"]


def test_a_slow_site_is_sent_a_request_again_only_until_its_pace_is_known(monkeypatch):
    clock, sent = types.SimpleNamespace(now=0, monotonic=lambda: clock.now), []
    monkeypatch.setattr("pipelines.sites.session.time", clock)

    def ask(site, content, seconds, stop):
        sent.append(len(content))
        clock.now += 50
        return wire.encode({"answer": site}) if seconds > 50 else None

    def copies(session, body):
        before = len(sent)
        session.ask_all("ping", body)
        return len(sent) - before

    link = types.SimpleNamespace(ask=ask, progress={}, why_late=str)
    with contextlib.closing(Session(link, ["a"], 1, 1)) as session:
        assert [copies(session, body) for body in (bytes(3_000_000), None, None)] == [1, 2, 1]
        assert session.traffic()["bytes_down"] == sum(sent)


def test_the_tasks_that_an_absent_site_has_missed_are_not_kept():
    class Model:
        def __call__(self, ask):
            return ask("ping", None)

    with contextlib.closing(Session(Link({"a"}), ["a", "b"], 1, 0.01)) as session:
        session.wait, models = Wait.FOR_MINIMUM, weakref.WeakSet()
        for _ in range(10):
            models.add(model := Model())
            session.gather({"a": model, "b": model})
        gc.collect()
        assert len(models) <= 2


def test_a_wait_says_for_whom_and_why(monkeypatch, caplog):
    monkeypatch.setattr("pipelines.sites.session._NOTICE_SECONDS", 0)
    link = Link({"a"})
    caplog.set_level("INFO", "fedweave")
    with contextlib.closing(Session(link, ["a", "b", "c"], 3, 1)) as session:
        threading.Timer(0.5, link.present.update, ["bc"]).start()
        session.ask_all("ping", None)
    assert "Waiting for b, c (it is offline)." in caplog.text
