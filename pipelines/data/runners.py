"""Running a transform on the Beam runner that the user chose."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from keras_models.options import InputError

# Beam's default runner would try to download a binary.
_LOCAL_RUNNER = "FnApiRunner"


def beam_options(flags: Sequence[str]) -> PipelineOptions:
    options = PipelineOptions(list(flags))
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            known = options.get_all_options()
    except SystemExit:
        reason = complaint.getvalue().strip().rpartition("error: ")[2]
        raise InputError(f"Beam refuses its options: {reason}.") from None
    for flag in flags:
        if flag.startswith("--") and not _is_known(flag, known):
            raise InputError(f"Beam has no option {flag}. fedweave's own options go before the --.")
    standard = options.view_as(StandardOptions)
    if (standard.runner or "direct").lower() in ("direct", "directrunner"):
        standard.runner = _LOCAL_RUNNER
    try:
        beam.runners.create_runner(standard.runner)
    except (ValueError, ImportError):
        raise InputError(
            f"Beam has no runner {standard.runner!r} installed. Check --runner."
        ) from None
    return options


def _is_known(flag: str, known: dict[str, Any]) -> bool:
    name = flag[2:].partition("=")[0].replace("-", "_")
    return any(spelling in known for spelling in (name, name + "s", name.removeprefix("no_")))


def run(transform: beam.PTransform, elements: list[Any], options: PipelineOptions) -> None:
    with beam.Pipeline(options=options) as pipeline:
        _ = pipeline | beam.Create(elements) | transform
