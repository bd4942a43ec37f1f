"""`revoke`, and what follows from it for the models that have learnt from that site's rows."""

import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError, check_choice
from pipelines.runs import provenance
from pipelines.runs.run import Run
from pipelines.sites import register
from pipelines.sites.kits import REVOKED, Kit, revoked_in, write_revoked

_log = logging.getLogger("fedweave")


def revoke(kit: str | PathLike[str], site: str) -> dict[str, Any]:
    """Shuts a site out of the federation. A coordinator that is running does so within a second.

    Args:
        kit: The coordinator's kit.
        site: The site's name.

    Returns:
        Under `affected`, each run, export and served version that has learnt from its rows.
    """
    opened = Kit(Path(kit), of_site=False)
    if site not in (revoked := revoked_in(opened.path)):
        revoked.append(check_choice("site", site, opened.sites()))
    write_revoked(opened.path, revoked)
    _log.info("%s is revoked. To undo that, remove it from %s.", site, Path(kit, REVOKED))
    affected = [entry for entry in register.entries(opened.path) if site in entry["sites"]]
    return {"site": site, "affected": affected}


def withdrawn_from(source: provenance.Source, other_kit: Path | None = None) -> list[str]:
    """Lists the sites that a model has learnt from, and that its kit or the other has revoked."""
    revoked = {site for kit in (source.kit, other_kit) if kit for site in revoked_in(kit)}
    return [site for site in source.sites or () if site in revoked]


def require_consent(data: Path, options: Mapping[str, Any], resumed: Run | None = None) -> None:
    """Refuses to train on from a model that learnt from a revoked site, unless the user insists.

    `data` is a dataset or a kit, `options` are the run's, and `resumed` is the run if it exists.
    """
    kit = provenance.kit_of_data(data)
    sources = [provenance.source_of_run(resumed)] if resumed else provenance.sources_in(options)
    for source in sources:
        if not (withdrawn := withdrawn_from(source, kit)):
            continue
        problem = f"{source.path} has learnt from the rows of {', '.join(withdrawn)}, now revoked"
        if not options.get("allow_withdrawn"):
            raise InputError(
                f"{problem}. Train a new model without it. If its terms let you go on from this "
                "one, pass --allow_withdrawn."
            )
        _log.warning("%s. So has this run.", problem)
