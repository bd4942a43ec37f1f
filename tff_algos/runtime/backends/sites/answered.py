"""A site's record of the sums that it has been in, so that no two of them can be subtracted."""

import collections
import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from tff_algos.runtime.backends.sites.hiding import Claim, Part, contributors

Groups = Mapping[Part, Mapping[str, Claim]]  # the sites in each part of a sum, with their claims
_VERSION = 1


class AnsweredSums:
    """Remembers which sites were in the sum for each question of a run, also after a restart.

    A question comes again when a run resumes, or is scored again. If other sites answer it then,
    the difference between the two totals is the sum of those that were in only one of them.
    """

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._earlier: dict[str, list[Groups]] = collections.defaultdict(list)
        for line in file.read_text().splitlines() if file and file.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):  # cut short, so the sum was not sent
                entry = json.loads(line)
                self._earlier[entry["question"]].append(
                    {
                        (name, key): {site: Claim.read(claim) for site, claim in claims.items()}
                        for name, key, claims in entry["parts"]
                    }
                )

    def allows(self, site: str, question: str, groups: Groups) -> bool:
        """Says whether every such difference would be fit to be seen, if `site` were in both."""
        for earlier in self._earlier.get(question, ()):
            for part in earlier.keys() & groups.keys():
                before, now = earlier[part], groups[part]
                both = before.keys() & now.keys()
                others = {
                    name: claim for name, claim in {**before, **now}.items() if name not in both
                }
                if site in both and len(contributors(others)) < len(others):
                    return False
        return True

    def add(self, question: str, groups: Groups) -> None:
        if groups in self._earlier[question]:
            return
        if self._file:
            parts = [[*part, claims] for part, claims in groups.items()]
            entry = {"version": _VERSION, "question": question, "parts": parts}
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(entry))
        self._earlier[question].append(groups)
