"""The steps of a partition. Each takes the workers' last results, and returns their next tasks."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from keras_models.tasks.base import Task
from keras_models.tasks.registry import DEFAULT_TASK, TASKS, task_class
from keras_models.tasks.targets import Targets
from pipelines.data import storage
from pipelines.data.dataset import CLIENTS_FILE
from pipelines.data.inputs import Inputs
from pipelines.data.job import blocks, checks, cutting, fitting, identity, people, scan
from pipelines.data.job.blocks import Block, Staged
from pipelines.data.job.draft import REJECTS_FILE, Draft
from pipelines.data.labels import LabelCells
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import LABEL, LINE, Reject, count_notes
from pipelines.data.schema import columns, texts
from pipelines.data.series import REPEATED_TIME
from pipelines.data.splitting.plan import make_plan
from pipelines.data.splitting.schemes import grouped
from pipelines.data.storage import write_csv
from tfx_artifacts.store import folders

Tasks = list[Callable[[], Any]]
Step = Callable[[Any, list[Any]], Tasks]
_FILES_A_TASK = 1024
_RUNS, _LONGEST_RUN = 32, 8  # longer runs of blocks make fewer pieces, and take more memory


class Job:
    """The state of a partition, which travels from step to step. It holds no feature's values.

    A runner may repeat a step. So a step assigns new attributes instead of changing them in place,
    and removes no file.
    """

    def __init__(self, inputs: Inputs, draft: Draft, options: PartitionOptions) -> None:
        self._inputs, self._folder, self._options = inputs, draft.folder, options
        self._scratch = draft.scratch
        self._has_commas = False  # whether some feature has decimal commas
        self._kind, self._task_notes = task_class(options.task).kind, list[str]()

    @property
    def _task(self) -> type[Task]:
        return task_class(self._kind)  # by name, since a notebook's class can't be pickled

    def stage(self, _: list[Any]) -> Tasks:
        """Has workers read each source into blocks, and compute each file's checksum."""
        files = list(itertools.chain(*self._inputs.files))
        tasks = [
            functools.partial(blocks.stage, source, number, self._scratch, self._options)
            for number, source in enumerate(self._inputs.sources)
        ]
        batches = (
            files[start : start + _FILES_A_TASK] for start in range(0, len(files), _FILES_A_TASK)
        )
        return [*tasks, *(functools.partial(blocks.digests_of, batch) for batch in batches)]

    def profile(self, results: list[Any]) -> Tasks:
        """Chooses the task, and finds whose the rows are. Workers then profile the columns."""
        count = len(self._inputs.sources)
        staged, checksums = results[:count], itertools.chain.from_iterable(results[count:])
        groups = (list(itertools.islice(checksums, len(files))) for files in self._inputs.files)
        self._digests = [entry for group in groups for entry in blocks.listed(group)]
        self._source_rows = [sum(b.rows for b in source) + len(bad) for source, bad, _ in staged]
        counts = (source.counts for source in staged)
        self._reading_notes = count_notes(zip(self._inputs.sources, counts, strict=True))
        self._rejects: list[Reject] = []
        self._accept(staged)
        scan.require_rows(self._inputs, self._blocks, self._options)
        if not self._options.task:
            self._choose_task()
        self._found = people.find_people(self._inputs, self._blocks, self._options)
        names = list(self._inputs.main.table_inputs.values())
        return [functools.partial(blocks.profile, block, names) for block in self._blocks if names]

    def convert(self, profiles: list[columns.Profiles]) -> Tasks:
        """Gives each column a type. Workers then convert, and set aside the rows that don't fit."""
        left_out, public_rows = self._found.left_out, self._found.public_rows
        self._schema = schema = scan.infer_schema(
            self._inputs, self._blocks, profiles, left_out, public_rows, self._options
        )
        styles = (style for by_column in schema.styles.values() for style in by_column.values())
        self._has_commas = any(style.notation == "comma" for style in styles)
        tasks: Tasks = []
        for block, profile in zip(self._blocks, profiles or itertools.repeat({}), strict=False):
            own = schema.styles[block.source]
            source = (
                self._inputs.sources[block.source] if columns.has_failures(profile, own) else None
            )
            tasks.append(functools.partial(blocks.convert, block, schema.features, own, source))
            if source and not self._options.max_rejects:
                self._read_targets()  # since a wrong --label is the first thing to know of
                return tasks[-1:]  # its first bad row ends the job
        return tasks

    def place(self, converted: list[Staged]) -> Tasks:
        """Plans each row's place. Workers then sort runs of blocks into buckets."""
        self._accept(converted)
        self._plan()
        self._bucket_starts = self._layout.bucket_starts(self._part_sizes)
        starts = itertools.accumulate((block.rows for block in self._blocks), initial=0)
        placings = list(zip(self._blocks, starts, strict=False))
        length = min(len(placings) // _RUNS + 1, _LONGEST_RUN)
        place = functools.partial(blocks.place, self._layout, self._bucket_starts)
        return [
            functools.partial(place, run, placings[first : first + length])
            for run, first in enumerate(range(0, len(placings), length))
        ]

    def write(self, by_run: list[np.ndarray]) -> Tasks:
        """Has workers write the Parquet files of each bucket."""
        pieces = np.concatenate(by_run)
        counts = np.diff([*self._bucket_starts, len(self._part_sizes)])
        spans = list(zip(self._bucket_starts.tolist(), counts.tolist(), strict=True))
        return [
            functools.partial(blocks.write, self._layout, pieces[members], spans[bucket])
            for bucket, members in grouped(pieces["bucket"])
        ]

    def describe(self, written: list[blocks.Written]) -> Tasks:
        """Writes the roster, the rejects and, last, the manifest."""
        examples, placed = sum(block.rows for block in self._blocks), int(self._part_sizes.sum())
        if (rows := sum(bucket.rows for bucket in written)) != placed:
            raise RuntimeError(f"The Beam runner wrote {rows} of {placed} rows.")
        main, roster = self._inputs.main, self._clients_file.read_bytes()
        outlined = {part: found for bucket in written for part, found in bucket.outlines.items()}
        classes = self._settings["names"] if self._task.has_classes else ()
        clients = json.loads(roster)
        gaps = checks.compare_clients(outlined, clients, main.label, classes, self._options)
        pieces = zip(*(chunk for bucket in written for chunk in bucket.statistics), strict=True)
        crowd = None if self._inputs.site else self._crowd
        fit = fitting.fit_features(self._layout.features, pieces, crowd)
        notes = [
            *self._reading_notes,
            *self._task_notes,
            *self._found.notes,
            *self._notes,
            *scan.feature_notes(fit.features, self._schema, self._inputs),
            *gaps,
            *fit.notes,
            *self._left_out,
        ]
        fitting.show_farthest(fit)
        fitted = scan.kept_features(fit.features)
        checksums = [[*bucket.checksums.values()] for bucket in written]
        content = [self._settings, fitted, clients, checksums]
        manifest = {
            "fingerprint": hashlib.sha256(json.dumps(content).encode()).hexdigest(),
            "sha256": {CLIENTS_FILE: hashlib.sha256(roster).hexdigest()},
            "examples": examples,
            "unused_examples": examples - placed,
            "rejects": len(self._rejects),
            "inputs": self._digests,
            "source": self._inputs.source,
            "group": self._found.group and self._found.group.column,
            "named_clients": self._named_clients,
            "server_rows_from_clients": self._server_rows_from_clients,
            "label": main.label or self._settings["names"][0],
            "task": self._settings,
            "classes": self._settings["names"],
            **({} if self._task.has_classes else {"strata": self._strata}),
            "features": fitted,
            **self._text_lengths(written),
            "decimal_commas": self._has_commas,
            "pools": self._pools,
            "packs": [span for bucket in written for span in bucket.checksums if span[1] > 1],
            "options": dataclasses.asdict(self._options),
            "notes": notes,
            "left_out": self._left_out,
            "giveaways": self._giveaways,
            "lists_labels": self._lists_labels,
        }
        (self._folder / CLIENTS_FILE).write_bytes(roster)
        if self._rejects:
            listed = ((reject.file, reject.line, reject.reason) for reject in self._rejects)
            write_csv(self._folder / REJECTS_FILE, ["file", "line", "reason"], listed)
        # In place, since an object store can't rename.
        folders.write_json(self._folder / folders.MANIFEST, folders.versioned("dataset", manifest))
        return []

    def _text_lengths(self, written: list[blocks.Written]) -> dict[str, Any]:
        if self._layout.features[0]["type"] != columns.TEXT or self._task.reads_windows:
            return {}
        shares = sum(bucket.long_texts for bucket in written) / self._part_sizes.sum()
        return {
            "long_texts": dict(
                zip(map(str, texts.LIMITS), np.round(shares, 6).tolist(), strict=True)
            )
        }

    def _accept(self, staged: list[Staged]) -> None:
        """Takes these blocks as the input, unless their bad rows make too many."""
        self._blocks: list[Block] = [b for source in staged for b in source.blocks if b.rows]
        rejects = [*self._rejects, *(reject for source in staged for reject in source.rejects)]
        self._rejects = sorted(rejects, key=lambda reject: (reject.file, reject.line or 0))
        limit = self._options.max_rejects  # a count or, below 1, a share of all rows
        bad = [reject for reject in self._rejects if not reject.is_expected]
        if bad and not limit:
            raise InputError(f"{bad[0]} To set such rows aside, pass --max_rejects.")
        if len(bad) > (limit if limit >= 1 else limit * sum(self._source_rows)):
            raise InputError(
                f"More rows are bad than --max_rejects {limit:g} allows: at least "
                f"{len(bad):,}. The first is {bad[0]}"
            )

    def _choose_task(self) -> None:
        """Takes the first task that claims the labels, or else the default one."""
        labels = self._label_cells()
        for task in sorted(TASKS.values(), key=lambda task: task is DEFAULT_TASK):
            notes = task.detect(labels)
            self._kind, self._task_notes = task.kind, notes or []
            if notes is not None:
                break

    def _label_cells(self) -> LabelCells:
        tables = [
            (self._inputs.sources[number], pa.concat_tables(b.read(LABEL, LINE) for b in group))
            for number, group in itertools.groupby(self._blocks, lambda block: block.source)
        ]
        return LabelCells(tables, self._options, self._has_commas, inputs=self._inputs)

    def _read_targets(self) -> Targets:
        """Reads every row's target, after setting aside the rows whose target does not fit."""
        scan.require_rows(self._inputs, self._blocks, self._options)
        rows = sum(block.rows for block in self._blocks)
        if not self._task.has_labels:
            return Targets(list(self._inputs.main.inputs), np.zeros(rows, np.int32))
        labels = self._label_cells()
        targets = self._task.read_targets(labels)
        if targets.faults:
            self._set_aside(targets.faults)
            return self._read_targets()
        targets.notes += self._task.check_targets(targets, labels)
        return targets

    def _set_aside(self, faults: dict[int, str]) -> None:
        """Takes the rows with these numbers out of the blocks, if so many may be bad."""
        labels = self._label_cells()
        rejects = list(itertools.starmap(labels.reject, sorted(faults.items())))
        self._accept([Staged(self._blocks, rejects)])
        is_bad = self._by_block(np.isin(np.arange(labels.rows), list(faults)))
        self._accept([Staged(list(map(Block.without, self._blocks, is_bad)), [])])

    def _windows(self) -> cutting.Windows:
        """Cuts the series, after setting aside the rows that repeat a time."""
        targets = self._read_targets()
        cutter = cutting.Cutter(
            self._inputs, self._blocks, targets, self._found.group, self._options
        )
        if not len(repeated := cutter.series.repeated_rows()):
            return cutter.cut(self._schema.features)
        self._set_aside(dict.fromkeys(repeated.tolist(), REPEATED_TIME))
        return self._windows()

    def _plan(self) -> None:
        """Decides each row's client and share, and fits the task to the training rows."""
        inputs, options, features = self._inputs, self._options, self._schema.features
        if self._task.reads_series:
            self._blocks, history, targets, periods = self._windows()
            features = [history, *features]
        else:
            targets, periods = self._read_targets(), None
        values = targets.values
        strata = self._task.stratify(targets) if self._task.has_labels else (["all"], values)
        index, notes = scan.survey(
            inputs, self._blocks, targets, strata, self._source_rows, options
        )
        index = identity.identified(
            dataclasses.replace(index, periods=periods),
            inputs,
            self._blocks,
            features,
            targets,
            self._found,
            options.seed,
        )
        self._giveaways: list[str] = []
        doubts: list[str] = []
        if self._task.has_labels and not (self._task.reads_series or self._task.has_masks):
            self._giveaways, doubts = checks.giveaway_columns(
                inputs, self._blocks, features, targets, options
            )
        plan = make_plan(index, options)
        self._crowd = fitting.Crowd.of(plan.placements["person"][plan.placements["fit"]])
        scan.require_no_held_out_rows(inputs, self._blocks, plan.clients)
        self._strata, self._lists_labels = index.classes, targets.are_listed
        # A window is scaled by its own history, so the clients' series may differ in size.
        are_quantities = values.ndim > 1 and not self._task.outputs_may_differ and periods is None
        self._layout = blocks.Layout(
            self._folder,
            self._scratch,
            [feature for feature in features if feature["column"] not in self._giveaways],
            values.shape[1] if values.ndim > 1 else 0,
            plan.has_people,
            len(plan.clients),
            len(plan.clients) if len(index.client_ids) > 1 else 0,
            targets.names if are_quantities else (),
            targets.pixel_classes,
        )
        self._settings = self._task.fit(targets.names, values[plan.placements["fit"]])
        placements = self._by_block(plan.placements)
        for block, *planned in zip(self._blocks, placements, self._by_block(values), strict=True):
            block.save_plan(*planned)
        clients = json.dumps(plan.clients).encode()
        self._clients_file = self._scratch / f"{hashlib.sha256(clients).hexdigest()}.json"
        with storage.create(self._clients_file) as file:
            file.write(clients)
        parts = plan.placements["part"]
        self._part_sizes = np.bincount(parts[parts >= 0])
        self._named_clients = bool(index.client_ids)
        self._server_rows_from_clients = plan.server_rows_from_clients
        self._pools, self._left_out = plan.pools, plan.left_out
        self._notes = [*notes, *plan.notes, *doubts]

    def _by_block(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, np.cumsum([block.rows for block in self._blocks])[:-1])


STEPS: list[Step] = [Job.stage, Job.profile, Job.convert, Job.place, Job.write, Job.describe]
