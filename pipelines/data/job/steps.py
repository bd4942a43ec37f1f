"""Runs a job as a Beam chain: a step returns tasks, and the next step gets the tasks' results.

Some runners lose side branches and exceptions. So it uses only `Create`, `Flatten`, `ParDo` and
`GroupByKey` on a single branch, and an error in the user's input travels as data.
"""

import copy
import errno
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam

from keras_models.base.errors import InputError
from pipelines.data.job.chain import STEPS, Job, Step, Tasks
from tfx_artifacts.store import folders

_JOB = -1  # the position at which the job, or its fault, travels beside the tasks
_SEEDS = 256  # Dask never makes more partitions than a pipeline has elements at its start
# A runner's retry would meet these errors again.
_LASTING = (errno.ENOENT, errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
Element = tuple[int, Any]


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


def _attempt(task: Callable[[], Any]) -> Any:
    try:
        return task()
    except InputError as fault:
        return InputError(str(fault))
    except OSError as error:
        if error.errno not in _LASTING:
            raise
        return folders.unusable(error)


def _message(result: Any) -> str | None:
    return str(result) if isinstance(result, InputError) else None
