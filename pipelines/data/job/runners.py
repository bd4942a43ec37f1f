"""Running a transform on the Beam runner that the user chose."""

import contextlib
import importlib.util
import io
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from keras_models.base.errors import InputError

# Beam's default runner would try to download a binary.
_LOCAL_RUNNER = "FnApiRunner"
_DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"  # Beam knows no short name
_log = logging.getLogger("fedweave")


def beam_options(flags: Sequence[str]) -> PipelineOptions:
    options = PipelineOptions(list(flags))
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            _find_runner(options.view_as(StandardOptions))  # first, as it may bring options
            known = options.get_all_options()
    except SystemExit:
        reason = complaint.getvalue().strip().rpartition("error: ")[2]
        raise InputError(f"Beam refuses its options: {reason}.") from None
    for flag in flags:
        if flag.startswith("--") and not _is_known(flag, known):
            raise InputError(f"Beam has no option {flag}. fedweave's own options go before the --.")
    FileSystems.set_options(options)
    return options


def _find_runner(standard: StandardOptions) -> None:
    if (standard.runner or "direct").lower() in ("direct", "directrunner"):
        standard.runner = _LOCAL_RUNNER
    if standard.runner.lower() in ("dask", "daskrunner"):
        standard.runner = _DASK_RUNNER
        if not importlib.util.find_spec("distributed"):
            raise InputError("The Dask runner is an extra. Install fedweave[dask].")
    try:
        beam.runners.create_runner(standard.runner)
    except (ValueError, ImportError, AttributeError):
        raise InputError(
            f"Beam has no runner {standard.runner!r} installed. Check --runner."
        ) from None


def _is_known(flag: str, known: dict[str, Any]) -> bool:
    name = flag[2:].partition("=")[0].replace("-", "_")
    # Beam stores the Dask runner's flags under shorter names.
    dask = (
        name.removeprefix("dask_").removeprefix("client_").replace("connection_timeout", "timeout")
    )
    return any(spelling in known for spelling in (name, name + "s", name.removeprefix("no_"), dask))


def run(transform: beam.PTransform, options: PipelineOptions) -> None:
    with _plain_errors(), _cluster(options) if _is_dask(options) else contextlib.nullcontext():
        pipeline = beam.Pipeline(options=options)
        _ = pipeline | transform
        result = pipeline.run()
        try:
            result.wait_until_finish()
        finally:
            if _is_dask(options):  # the runner leaves it open, and its tasks running
                result.client.close()


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises Ctrl-C, SIGTERM and I/O errors as they are. Beam logs and wraps a step's errors."""
    logger = logging.getLogger("apache_beam.runners.common")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt | SystemExit | OSError):
            raise error.__context__ from None
        raise
    finally:
        logger.disabled = was_disabled


def _is_dask(options: PipelineOptions) -> bool:
    return options.view_as(StandardOptions).runner == _DASK_RUNNER


@contextlib.contextmanager
def _cluster(options: PipelineOptions) -> Iterator[None]:
    """Finds the Dask scheduler, or starts one on loopback, and gives its workers enough to do."""
    from apache_beam.runners.dask.dask_runner import DaskOptions
    from dask import distributed

    dask = options.view_as(DaskOptions)
    with contextlib.ExitStack() as stack:
        chatter = logging.getLogger("distributed")
        stack.callback(chatter.setLevel, chatter.level)
        chatter.setLevel(logging.ERROR)
        if not dask.address and not dask.scheduler_file:
            local = distributed.LocalCluster(
                host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=logging.ERROR
            )
            dask.address = stack.enter_context(local).scheduler_address
        where = dask.address or dask.scheduler_file
        try:
            timeout = {"timeout": dask.timeout} if isinstance(dask.timeout, int) else {}
            with distributed.Client(
                dask.address, scheduler_file=dask.scheduler_file, **timeout
            ) as client:
                threads = sum(client.nthreads().values())
        except (OSError, ValueError):
            raise InputError(f"No Dask scheduler answers at {where}. Start it first.") from None
        if not threads:
            _log.warning("The Dask scheduler at %s has no workers yet. The job waits.", where)
        if not dask.npartitions and not dask.partition_size:
            dask.npartitions = max(2 * threads, 4)  # Beam's default would make it two
        yield
