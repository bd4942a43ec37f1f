import contextlib

from pipelines.federation.session import Session
from tff_algos.runtime.backends.sites import wire


class Link:
    def __init__(self, present):
        self.present = present

    def ask(self, site, content, seconds, stop):
        return wire.encode({"answer": site}) if site in self.present else None


def test_work_goes_on_without_a_site_until_it_is_back():
    link = Link({"a", "b"})
    with contextlib.closing(Session(link, ["a", "b", "c"], 2, 0.01)) as session:
        assert sorted(session.ask_all("ping", None)) == ["a", "b"]
        assert session.missing() == {"c"}
        link.present = {"a", "c"}  # now the minimum needs it
        assert sorted(session.ask_all("ping", None)) == ["a", "c"]
        assert session.missing() == {"b"}
