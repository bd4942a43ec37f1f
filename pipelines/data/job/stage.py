"""The `partition` command: turns users' files into a federated dataset, on any Beam runner.

Some runners lose side branches and exceptions. So the pipeline uses only `Create`, `Flatten`,
`ParDo` and `GroupByKey` on a single branch, and an error in the user's input travels as data.
"""

import contextlib
import copy
import dataclasses
import errno
import functools
import importlib.util
import io
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from keras_models.base.errors import InputError
from pipelines.data import in_memory, storage
from pipelines.data.inputs import Inputs, open_inputs
from pipelines.data.job.chain import STEPS, Job, Step, Tasks
from pipelines.data.job.draft import Draft, new_draft
from pipelines.data.options import PartitionOptions, partition_options
from tfx_artifacts.store import folders

_FAULT_FILE = "fault.json"
_LOCAL_RUNNER = "FnApiRunner"  # Beam's default runner would try to download a binary
_DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"  # Beam knows no short name
_log = logging.getLogger("fedweave")
_JOB = -1  # the position at which the job, or its fault, travels beside the tasks
_SEEDS = 256  # Dask never makes more partitions than a pipeline has elements at its start
# A runner's retry would meet these errors again.
_LASTING = (errno.ENOENT, errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
Element = tuple[int, Any]


def partition(
    input: in_memory.Input,
    out: str | PathLike[str],
    *,
    beam_options: Sequence[str] = (),
    **options: Any,
) -> Path:
    """Splits data into clients, and writes it as a federated dataset.

    Args:
        input: A file, a folder, a glob, a URL that Beam can read, or `tfds:NAME`. Or rows in
            memory: a data frame, a dict of arrays whose keys serve as columns, or a pair `(x, y)`.
        out: The dataset's folder, which must be new or empty.
        beam_options: Flags for Beam, such as `["--direct_num_workers=2"]`.
        **options: The flags of `fedweave partition`, such as `label="disease"`. The `task` may
            also be a subclass of `Task`.

    Returns:
        The dataset's path.
    """
    settings = partition_options(options)
    with in_memory.as_file(input) as file:

        def opened(_: Path) -> Inputs:
            inputs = open_inputs(file, settings)
            return inputs if in_memory.is_path(input) else dataclasses.replace(inputs, source=None)

        return run_job(opened, out, settings, beam_options)


def run_job(
    open_in: Callable[[Path], Inputs],
    out: str | PathLike[str],
    settings: PartitionOptions,
    beam_options: Sequence[str],
) -> Path:
    """Runs the job on the inputs that `open_in` opens, given the job's scratch folder."""
    path, runner = storage.locate(out), _parse_beam_options(beam_options)
    with new_draft(path) as draft:
        start = functools.partial(Job, open_in(draft.scratch), draft, settings)
        _run(Steps(start, functools.partial(_report_fault, draft)), runner)
        if (fault := draft.workspace / _FAULT_FILE).exists():
            raise InputError(folders.read_json(fault))
        if not draft.is_whole:
            raise InputError(
                f"Beam's workers wrote nothing to {path}. They must see the input and --out at the "
                "same paths as this machine: use a shared disk or a bucket."
            )
    return path


def _report_fault(draft: Draft, fault: str | None) -> None:
    """Writes the message to a file, since runners hand no elements back to their program."""
    if fault:
        storage.remove(draft.scratch)  # first, as the fault may be a full disk
        message = fault.replace(str(draft.folder), str(draft.out))
        with storage.create(draft.workspace / _FAULT_FILE) as file:
            file.write(json.dumps(message).encode())


def _parse_beam_options(flags: Sequence[str]) -> PipelineOptions:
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
    dask = name.removeprefix("dask_").removeprefix("client_")
    dask = dask.replace("connection_timeout", "timeout")
    return any(spelling in known for spelling in (name, name + "s", name.removeprefix("no_"), dask))


def _run(transform: beam.PTransform, options: PipelineOptions) -> None:
    """Runs a job. Ctrl-C, SIGTERM and I/O errors are raised as they are, not logged and wrapped."""
    is_dask = options.view_as(StandardOptions).runner == _DASK_RUNNER
    logger = logging.getLogger("apache_beam.runners.common")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with contextlib.ExitStack() as stack:
            if is_dask:
                _connect_to_dask(options, stack)
            pipeline = beam.Pipeline(options=options)
            _ = pipeline | transform
            result = pipeline.run()
            if is_dask:  # the runner leaves it open, and its tasks running
                stack.callback(result.client.close)
            result.wait_until_finish()
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt | SystemExit | OSError):
            raise error.__context__ from None
        raise
    finally:
        logger.disabled = was_disabled


def _connect_to_dask(options: PipelineOptions, stack: contextlib.ExitStack) -> None:
    """Connects to the Dask scheduler or starts a local one, and sets how finely work is split."""
    from apache_beam.runners.dask.dask_runner import DaskOptions
    from dask import distributed

    dask = options.view_as(DaskOptions)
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
        dask.npartitions = max(2 * threads, 4)  # Beam's default gives only two


class Steps(beam.PTransform):
    """Waits for its input, and then runs `STEPS` on the job that `start` returns.

    It outputs what `finish` returns. `finish` gets the first error's message, or None.
    """

    def __init__(self, start: Callable[[], Job], finish: Callable[[str | None], Any]) -> None:
        super().__init__()
        self._start, self._finish = start, finish

    def expand(self, after: beam.PCollection) -> beam.PCollection:
        start, finish = self._start, self._finish
        seeds = after.pipeline | "Seed" >> beam.Create(range(_SEEDS))
        elements = seeds
        if not isinstance(after, beam.pvalue.PBegin):
            elements = (seeds, after) | beam.Flatten()
        elements = elements | "Wait" >> beam.Map(lambda _: (0, None)) | beam.GroupByKey()
        elements = elements | "Start" >> beam.Map(lambda _: (0, [(_JOB, _attempt(start))]))
        for step in STEPS[:-1]:
            name = step.__name__.title()
            elements = (
                elements
                | name >> beam.FlatMap(_advance, step)
                | f"{name}/Spread" >> beam.GroupByKey()
                | f"{name}/Work" >> beam.Map(_work)
                | f"{name}/Gather" >> beam.GroupByKey()
            )
        return (
            elements
            | STEPS[-1].__name__.title() >> beam.FlatMap(_advance, STEPS[-1])
            | "Commit" >> beam.GroupByKey()  # so a retry of `finish` repeats no step before it
            | "Finish" >> beam.MapTuple(lambda _, jobs: finish(_message(next(iter(jobs)))))
        )


def _advance(gathered: tuple[int, Iterable[Any]], step: Step) -> Iterator[Element]:
    job, *results = (result for _, result in sorted(gathered[1], key=lambda element: element[0]))
    job = next(filter(_message, [job, *results]), None) or copy.copy(job)
    tasks: Tasks | InputError = job if _message(job) else _attempt(lambda: step(job, results))
    if isinstance(tasks, InputError):
        yield _JOB, tasks
    else:
        yield from [(_JOB, job), *enumerate(tasks)]


def _work(spread: tuple[int, Iterable[Any]]) -> Element:
    position, (task,) = spread
    return 0, (position, task if position == _JOB else _attempt(task))


def _message(result: Any) -> str | None:
    return str(result) if isinstance(result, InputError) else None


def _attempt(task: Callable[[], Any]) -> Any:
    try:
        return task()
    except InputError as fault:
        return InputError(str(fault))
    except OSError as error:
        if error.errno not in _LASTING:
            raise
        return folders.unusable(error)
