"""Finds the columns that identify people, and decides which of them says whose each row is."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from keras_models.base.people import MIN_PEOPLE
from keras_models.tasks.registry import task_class
from pipelines.data.inputs import Inputs
from pipelines.data.job.blocks import Block
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.cells import as_text, text_of
from pipelines.data.readers.headers import Header, header_of, may_name_people
from pipelines.data.readers.source import (
    CLIENT,
    FILE,
    GROUP,
    ID_CHARACTERS,
    IMAGE_PATH,
    LABEL,
    MAIN,
    canonical,
)
from pipelines.data.schema import identifiers
from pipelines.data.schema.identifiers import SOME_VALUES, Look
from pipelines.data.schema.rarity import rows_of_enough_people

_SAMPLE_CELLS, _FIRST_ROWS = 1_000_000, 16
_FIRST_COLUMNS, _ROWS_TO_MATCH = 32, 2000
_MEASUREMENT = re.compile(r"[-+]?(\d{1,4}|\d*[.,]\d*[1-9]\d*)(\.0+)?([eE][-+]?\d+)?")
_MANY_CLIENTS = 20  # so many clients inside one site are taken for people
_SLACK = 1.1  # two columns still agree if a few people share a name, or have changed theirs
_ROWS_A_VALUE = 1.5  # with fewer, a column of unclear values does not count as repeating
# These stand for cells that no block holds: a row's file name, and a person that its path names.
_FILE_NAME, _IN_PATH = "_file_name", "_in_path"


class Group(NamedTuple):
    """Says where the blocks have each row's person."""

    column: str  # as the user knows it
    names: tuple[str, ...]  # of columns in the blocks: one, or a first name and a last name


class Finding(NamedTuple):
    group: Group | None  # without one, each row is a person
    left_out: list[str]  # the columns that must not be features
    notes: list[str]
    identity: Group | None = None  # it names people too, but so far each has only one row
    public_rows: int = MIN_PEOPLE  # the fewest rows that always belong to that many people


def find_people(inputs: Inputs, blocks: list[Block], options: PartitionOptions) -> Finding:
    """Chooses the group and the columns to leave out. A site raises `InputError` if in doubt."""
    table = _Table(inputs, [block for block in blocks if block.origin == MAIN])
    if not table.blocks:
        return Finding(None, [], [])
    columns = _suspects(table, options)
    notes = _label_notes(table, options)
    person, unclear = None, list[_Column]()
    if not options.group_column:
        person, unclear = _guess(table, columns, options, notes)
    elif inputs.main.has_group:
        person = _Column(table, Group(options.group_column, (GROUP,)), Look.PERSON)
    left_out = [
        column.feature
        for column in columns
        if column.feature
        and (column.look is not Look.UNCLEAR or column in unclear or column.agrees_with(person))
    ]
    if left_out:
        notes.append(
            "These columns look like identifiers, and are left out: "
            f"{', '.join(left_out[:10])}{', …' * (len(left_out) > 10)}. If one is not, name it in "
            "--categorical or --numeric."
        )
    named = sorted((c for c in columns if c.look is Look.PERSON), key=_clearness)
    is_free = named and not (options.group_column or named[0].repeats)
    if person:
        return Finding(person.group, left_out, notes, None, rows_of_enough_people(person.codes + 1))
    return Finding(None, left_out, notes, named[0].group if is_free else None)


def _clearness(column: "_Column") -> tuple[int, bool]:
    return column.empty, column.header is not Header.PERSON_ID


def ids_of(inputs: Inputs, blocks: list[Block], group: Group) -> pa.ChunkedArray:
    """Returns the id of each row's person, or null if its file lacks the group's column."""
    parts = [_Table(inputs, blocks).cells(name) for name in group.names]
    return identifiers.spelled_alike(pc.binary_join_element_wise(*parts, " "))


@dataclasses.dataclass
class _Table:
    """Reads columns of some blocks as text."""

    inputs: Inputs
    blocks: list[Block]

    def cells(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([self._cells(block, name) for block in self.blocks], pa.string())

    def sample(self, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Reads these columns from blocks at even steps. A file may lack some."""
        step = sum(block.rows for block in self.blocks) * len(names) // _SAMPLE_CELLS + 1
        chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
        for block in self.blocks[::step]:
            if held := [name for name in names if self._holds(block, name)]:
                table = block.read(*held)
                for name in held:
                    chunks[name].append(_short_text(table[name]))
        return {name: pa.chunked_array(chunks[name], pa.string()) for name in names}

    def _holds(self, block: Block, name: str) -> bool:
        source = self.inputs.sources[block.source]
        roles = {CLIENT: source.has_clients, GROUP: source.has_group, LABEL: True}
        return roles.get(name, not name.startswith("_") or name in source.spare.values())

    def _cells(self, block: Block, name: str) -> pa.Array:
        source = self.inputs.sources[block.source]
        if name == _FILE_NAME:
            return pa.repeat(text_of(source.path.name.partition(".")[0]), block.rows)
        if name == _IN_PATH and self._holds(block, IMAGE_PATH):
            paths = _short_text(block.read(IMAGE_PATH)[IMAGE_PATH]).to_pylist()
            return pa.array(map(_person_in, paths), pa.string())
        if name == _IN_PATH:
            return pa.repeat(_person_in(str(source.path)), block.rows)
        if not self._holds(block, name):
            return pa.nulls(block.rows, pa.string())
        return _short_text(block.read(name)[name])


def _short_text(cells: pa.ChunkedArray) -> pa.Array:
    return pc.utf8_slice_codeunits(as_text(cells.combine_chunks()), 0, ID_CHARACTERS)


def _person_in(path: str) -> str:
    return ["", *re.findall(identifiers.NUMBERED_PERSON, path)][-1]


@dataclasses.dataclass(eq=False)
class _Column:
    """A column that may identify people. All its cells are read only when they are needed."""

    table: _Table
    group: Group
    look: Look | None
    feature: str | None = None  # its name, if it would otherwise be a number or a category
    header: Header = Header.OTHER

    @functools.cached_property
    def codes(self) -> np.ndarray:
        """Numbers the distinct values. An empty cell gets -1."""
        ids = ids_of(self.table.inputs, self.table.blocks, self.group).fill_null("")
        distinct = pc.unique(ids)
        filled = distinct.filter(pc.not_equal(distinct, ""))
        return pc.index_in(ids, filled).fill_null(-1).to_numpy().astype(np.int64)

    @property
    def distinct(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def empty(self) -> int:
        return int(np.count_nonzero(self.codes < 0))

    @property
    def repeats(self) -> bool:
        least = _ROWS_A_VALUE if self.look is Look.UNCLEAR else 1
        return len(self.codes) - self.empty > least * self.distinct

    def agrees_with(self, other: "_Column | None") -> bool:
        """Tests whether both columns divide the rows in nearly the same way."""
        if other is None:
            return False
        both = (self.codes >= 0) & (other.codes >= 0)
        first, second = self.codes[both], other.codes[both]
        return _count(first, second) <= _SLACK * min(_count(first), _count(second))


def _count(first: np.ndarray, second: np.ndarray | int = 0) -> int:
    """Counts the distinct codes, or pairs of codes."""
    return pc.count_distinct((first << 32) + second).as_py()


def _suspects(table: _Table, options: PartitionOptions) -> list[_Column]:
    """Returns the columns that may identify people, other than those that were given a type."""
    main, texts = table.inputs.main, set(map(canonical, options.text))
    typed = set(map(canonical, options.named_columns))
    names = {c: name for c, name in main.table_inputs.items() if canonical(c) not in typed}
    names |= {column: name for column, name in main.spare.items() if name != IMAGE_PATH}
    if not names:
        return []
    start = table.blocks[0].read(*names.values())
    first, unnamed = start.slice(0, _FIRST_ROWS).to_pydict(), _unnamed_id(start, names)
    if options.group_column or any(header_of(column) is Header.PERSON_ID for column in names):
        unnamed = None
    names = {
        column: name
        for column, name in names.items()
        if may_name_people(column) or column == unnamed or not _are_measured(first[name])
    }
    sample, suspects = table.sample(list(names.values())), []
    for column, name in names.items():
        look = identifiers.look_of(column, sample[name]) or (Look.ID if column == unnamed else None)
        is_feature = column not in main.spare and canonical(column) not in texts
        if look:
            group, feature = Group(column, (name,)), column if is_feature else None
            suspects.append(_Column(table, group, look, feature, header_of(column)))
    return suspects


def _unnamed_id(start: pa.Table, names: dict[str, str]) -> str | None:
    """Looks among the first columns for one that acts as a person's id, whatever it is called."""
    shown = dict(itertools.islice(names.items(), _FIRST_COLUMNS))
    cells = {c: _short_text(start[name][:_ROWS_TO_MATCH]) for c, name in shown.items()}
    unknown = (column for column in cells if header_of(column) is Header.OTHER)
    return identifiers.acting_as_id(cells, unknown)


def _are_measured(cells: list[object]) -> bool:
    """Rules out most columns of numbers from their first cells, which is quick."""
    matches = [bool(_MEASUREMENT.fullmatch(text)) for text in map(text_of, cells) if text]
    return 2 * sum(matches) > len(matches)


def _label_notes(table: _Table, options: PartitionOptions) -> list[str]:
    """Objects to a label that names people, since a model lists its classes."""
    main = table.inputs.main
    if not main.label or main.label_columns or options.group_column:
        return []
    if identifiers.look_of(main.label, table.sample([LABEL])[LABEL]) is not Look.PERSON:
        return []
    problem = f"label {main.label!r} seems to name people, and a model lists its classes."
    if table.inputs.site:
        raise InputError(
            f"The {problem} Pass another --label. If it does not name people, say whose each row "
            "is with --group_column COL, or --group_column row for a person a row."
        )
    return [f"Warning: the {problem}"]


def _guess(
    table: _Table, columns: list[_Column], options: PartitionOptions, notes: list[str]
) -> tuple[_Column | None, list[_Column]]:
    """Returns the column that names each row's person, and those that leave it in doubt."""
    at_site, client = bool(table.inputs.site), _client(table, options)
    named = [column for column in columns if column.look is Look.PERSON]
    if client and client.look is Look.PERSON:
        if at_site:
            named.insert(0, client)
        elif all(column.header is not Header.PERSON_ID for column in named):
            return None, []  # a group would move none of their rows, and only thin vocabularies
    named = named or _other_names(table, columns)
    person, doubts = _clearest(named)
    if not named:
        unsure = (c for c in columns if c.feature and c.look in (Look.ID, Look.UNCLEAR))
        doubts = [column for column in unsure if _repeats_in_a_client(column, client)]
        if at_site and client and not doubts and _may_be_people(client):
            person = client
    if doubts and at_site:
        raise InputError(_question(doubts, table.inputs.name))
    if doubts:
        enough = [column for column in doubts if named or column.distinct >= SOME_VALUES]
        person = min(enough, key=lambda column: column.distinct, default=None)
    if person and not person.repeats:
        person = None
    if person and client and not at_site and _has_one_each(client, person):
        person = None
    if person:
        notes += _guess_notes(person, doubts)
    elif at_site and task_class(options.task).reads_series:
        raise InputError(
            f"Whose is each series of {table.inputs.name}? Its windows are no separate people. "
            "Pass the column that says so to --group_column. If no series describes a single "
            "person, as with a ward's admissions, pass --group_column row."
        )
    elif at_site:
        notes.append("Each row counts as a person. If people have several, pass --group_column.")
    return person, doubts


def _client(table: _Table, options: PartitionOptions) -> _Column | None:
    if not table.inputs.main.has_clients:
        return None
    column = options.client_column or "client"
    look = identifiers.look_of(column, table.sample([CLIENT])[CLIENT])
    group = Group(column, (CLIENT,))
    return _Column(table, group, look, header=header_of(column))


def _may_be_people(client: _Column) -> bool:
    least = SOME_VALUES if client.look else _MANY_CLIENTS
    return client.header is not Header.THING and client.distinct >= least


def _has_one_each(client: _Column, person: _Column) -> bool:
    return _count(client.codes, person.codes) == _count(client.codes) == _count(person.codes)


def _other_names(table: _Table, columns: list[_Column]) -> list[_Column]:
    """Looks for people in a first name with a last name, and then in the names of the files."""
    by_header = {column.header: column.group for column in columns}
    first, last = by_header.get(Header.FIRST_NAME), by_header.get(Header.LAST_NAME)
    if first and last:
        both = Group(f"{first.column} + {last.column}", first.names + last.names)
        return [_Column(table, both, Look.PERSON)]
    sources = [table.inputs.sources[block.source] for block in table.blocks]
    paths = {source.path for source in sources}
    if len(paths) == 1 and IMAGE_PATH not in sources[0].spare.values():
        return []
    in_path = _Column(table, Group(FILE, (_IN_PATH,)), Look.PERSON)
    if in_path.distinct > 1 and not in_path.empty:
        return [in_path]
    stems = pa.chunked_array([[text_of(path.name.partition(".")[0]) for path in sorted(paths)]])
    look = identifiers.look_of("", stems) if len(paths) > 1 else None
    are_names = look is Look.PERSON or (look is Look.ID and len(paths) >= SOME_VALUES)
    return [_Column(table, Group(FILE, (_FILE_NAME,)), Look.PERSON)] * are_names


def _clearest(named: list[_Column]) -> tuple[_Column | None, list[_Column]]:
    """Picks among the columns that name people, or returns those that leave a doubt. Where they
    disagree, those that were dropped give way."""
    if not any(column.repeats for column in named):
        return None, []
    kept = [column for column in named if column.feature or column.group.names == (CLIENT,)]
    for columns in filter(None, (named, kept)):
        best = min(columns, key=_clearness)
        if all(map(best.agrees_with, columns)):
            return (None, [best]) if best.empty and best.repeats else (best, [])
    return None, kept or named


def _repeats_in_a_client(column: _Column, client: _Column | None) -> bool:
    """Tests for repeats, other than of row numbers that start anew in each client or file."""
    if not column.repeats:
        return False
    blocks, is_filled = column.table.blocks, column.codes >= 0
    files = np.repeat([block.source for block in blocks], [block.rows for block in blocks])
    places = client.codes if client else files
    return _count(column.codes[is_filled], places[is_filled]) < is_filled.sum()


def _question(doubts: list[_Column], file: str) -> str:
    first = doubts[0]
    titles = " and ".join(repr(column.group.column) for column in doubts[:5])
    if first.look is not Look.PERSON:
        return (
            f"In {file}, the values of {titles} repeat, and may stand for people. Pass "
            "--group_column COL if a column names each row's person, --categorical COL (or "
            "--numeric COL) if it is safe to learn from, or --drop COL to leave it out."
        )
    if len(doubts) > 1:
        return (
            f"In {file}, {titles} all seem to name people, but they disagree on whose the rows "
            "are. Pass the right one to --group_column, or the others to --drop or --categorical."
        )
    return (
        f"In {file}, {titles} seems to name each row's person, but {first.empty:,} rows have none. "
        "Fill them in, or pass it to --group_column, with --max_rejects to set those rows aside. "
        "If it does not name people, pass it to --categorical instead of --drop."
    )


def _guess_notes(person: _Column, doubts: list[_Column]) -> list[str]:
    title = repr(person.group.column)
    note = f"Each row's person is taken from {title}, with {person.distinct:,} people."
    if len(doubts) > 1 or person.look is not Look.PERSON:
        titles = " or ".join(repr(column.group.column) for column in doubts[:5]) or title
        note = f"Warning: {titles} may name people, so the safe choice is made. {note}"
    notes = [f"{note} Pass --group_column COL to choose, or --group_column row for a person a row."]
    if person.empty:
        notes.append(f"The {person.empty:,} rows with nothing in {title} count as one person.")
    return notes
