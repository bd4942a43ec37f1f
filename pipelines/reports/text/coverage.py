"""Says which real sites a figure leaves out, and why."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keras_models.tasks.registry import task_class
from pipelines.reports.text.figures import counted


def describe_coverage(summary: Mapping[str, Any], *, names: bool = True) -> Iterator[str]:
    """Says each thing once, with the protocols that it holds for. Without `names`, it only counts
    the sites."""
    by_protocol = {**summary["protocols"], "validation": summary.get("validation")}
    said: dict[str, list[str]] = {}
    for protocol, scores in by_protocol.items():
        coverage = (scores or {}).get("coverage")
        if not coverage or protocol == "global_test":  # which pools the rows of own_test
            continue
        for sentence in _sentences(coverage, summary, names):
            said.setdefault(sentence, []).append(protocol)
    for sentence, protocols in said.items():
        is_pooled_too = "own_test" in protocols and "coverage" in by_protocol.get("global_test", ())
        yield f"{listed([*protocols, *['global_test'] * is_pooled_too])}: {sentence}"


def _sentences(
    coverage: Mapping[str, Any], summary: Mapping[str, Any], names: bool
) -> Iterator[str]:
    def sites(ids: Sequence[str], unnamed: int = 0) -> str:
        if not names:
            return counted(len(ids) + unnamed, "site")
        return listed([*ids, *[f"{unnamed} of the sites that show no scores"] * bool(unnamed)])

    missing = summary.get("sites", {}).get("missing", ())
    absent = [id for id in coverage["left_out"] if id.partition("/")[0] in missing]
    if absent:
        yield f"The figures leave out {sites(absent)}, which did not answer."
    if withheld := [id for id in coverage["left_out"] if id not in absent]:
        what = "The figures leave out" if coverage["scored"] else "Nobody could be scored at"
        yield (
            f"{what} {sites(withheld)}. A site's scores leave it only if five people stand behind "
            "them and it allows them to be seen, or if other sites' scores hide them."
        )
    if unshown := coverage["unshown"]:
        yield f"The scores of {sites(unshown)} are in the means, but are not shown on their own."
    if coverage["partial"] or coverage["unnamed_partial"]:
        partial = sites(coverage["partial"], coverage["unnamed_partial"])
        yield task_class(summary["task"]).withheld_note.format(sites=partial)


def listed(names: Sequence[str]) -> str:
    """Returns "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
