"""Reads the cells of `--label` as classes, numbers or flags, as a task asks."""

import collections
import itertools
import shlex
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError, check_choice
from keras_models.tasks.targets import Targets
from pipelines.data.inputs import Inputs
from pipelines.data.lists import split_cells
from pipelines.data.options import MAX_CLASSES, MAX_MASK_CLASSES, MAX_TARGET_VALUES, FileOptions
from pipelines.data.readers.cells import MISSING_CATEGORY
from pipelines.data.readers.source import LABEL, LINE, MAIN, SERVER_FILE, TEST_SPLIT, Reject, Source
from pipelines.data.schema import columns, missing, parsers, units
from pipelines.data.schema.parsers import normal_form

_FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "t", "y"), 1.0)
_FLAGS |= dict.fromkeys(("0", "0.0", "0,0", "false", "no", "f", "n"), 0.0)
_FEW_SIGNS = 2  # where more classes are punctuation marks, so are `.` and `?`
_MOSTLY = 0.9  # with this share of fitting cells, the others are taken as mistakes
Texts = dict[str, pa.Array]  # the cells of each target, by its name


class LabelCells:
    """Implements `keras_models.tasks.targets.Labels`, which describes the public methods.

    Args:
        tables: Each source with its columns LABEL and LINE, in the order of the rows.
        options: How the user asked for the files to be read.
        decimal_commas: Whether some feature has decimal commas, which settles cells like `1,500`.
        inputs: What is being partitioned, if the targets are for a new dataset.
        known: The names of the targets, if they are for a trained model.
    """

    def __init__(
        self,
        tables: Sequence[tuple[Source, pa.Table]],
        options: FileOptions,
        decimal_commas: bool,
        *,
        inputs: Inputs | None = None,
        known: Sequence[str] = (),
    ) -> None:
        self._sources, self._main = [source for source, _ in tables], tables[0][0]
        for source in self._sources:
            if len(source.label_columns) != len(self._main.label_columns):
                raise InputError(
                    f"{source.path} and {self._main.path} have different numbers of labels a row. "
                    "Give them the same."
                )
        self._table = pa.concat_tables(table.select([LABEL, LINE]) for _, table in tables)
        self._cells = self._table[LABEL].combine_chunks()
        self._starts = np.cumsum([0, *(len(table) for _, table in tables)])
        self._decimal, self._decimal_commas, self._known = options.decimal, decimal_commas, known
        self._declared = missing.Declared(options.missing_values)
        self._renames: Sequence[str] = getattr(options, "rename_labels", ())

        origins = np.array([source.origin for source in self._sources], np.int8)
        self._origins = np.repeat(origins, np.diff(self._starts))
        self.is_main, self.is_test = self._origins == MAIN, self._origins == TEST_SPLIT
        self.label, self.columns = str(self._main.label), self._main.label_columns
        self.input_name = inputs.name if inputs else str(self._main.path)
        self.rows, self.at_site = len(self._table), bool(inputs and inputs.site)
        self.declares_classes = bool(self._main.class_names or self._renames)
        self.are_masks = self._main.has_masks

    def reject(self, row: int, reason: str) -> Reject:
        """Describes a bad row by its file and line."""
        return self._source_of(row).reject(self._table[LINE][row].as_py(), reason)

    def locate(self, row: int, message: str) -> str:
        return str(self.reject(row, message))

    def are_flags(self) -> bool:
        if not self.columns:
            return False
        cells = pc.list_flatten(self._cells)
        filled = ~parsers.is_missing(cells)
        return np.isfinite(_parse_flags(cells)).sum() >= _MOSTLY * filled.sum()

    def are_lists(self) -> bool:
        distinct = pc.unique(self._cells)
        if len(distinct) > self.rows // 2:
            return False
        items = [item for listed in split_cells(distinct.to_pylist()) for item in set(listed or ())]
        return len(set(items)) < min(len(items), len(distinct))  # some items recur in other cells

    def distinct_numbers(self) -> np.ndarray | None:
        counted = pc.value_counts(self._cells)
        cells, counts = counted.field("values"), counted.field("counts").to_numpy()
        bare, written = units.split(cells)
        believed = units.believable(written, ~parsers.is_missing(cells))
        bare = pc.if_else(np.isin(written, list(believed)), bare, cells)
        readings = [parsers.parse(bare, style) for style in parsers.STYLES["number"]]
        numbers = max(readings, key=lambda reading: np.isfinite(reading).sum())
        if counts[np.isfinite(numbers)].sum() < _MOSTLY * counts[~parsers.is_missing(cells)].sum():
            return None
        return np.unique(numbers[np.isfinite(numbers)])

    def as_classes(self, advice: str) -> Targets:
        cells, notes = unify(self._cells, self._renames, self._known)
        if faults := self._unlabelled(cells):
            return Targets([], np.zeros(self.rows, np.int32), faults)
        names = list(self._known) or self._class_names(cells, advice)
        if not (self._known or self.declares_classes):
            self._require_no_class_code(cells, names)
        indices = pc.index_in(cells, pa.array(names))
        if indices.null_count:
            row = pc.index(indices.is_null(), True).as_py()
            path, label = self._source_of(row).path, cells[row].as_py()
            if self._known:
                check_choice(f"label in {path}:", label, names)
            raise InputError(
                f"{path} has the label {label!r}, which {self.input_name} lacks. Give both files "
                "the same classes."
            )
        return Targets(names, indices.to_numpy(), notes=notes)

    def as_numbers(self, kind: str, flags: Sequence[str] = ()) -> Targets:
        texts = self._split_columns() if self.columns else {self.label: self._cells}
        for name in flags:
            read = _parse_flags(texts[name])
            texts[name] = pc.if_else(np.isnan(read), texts[name], np.where(read == 1, "1", "0"))
        if not self.columns and pc.any(pc.starts_with(self._cells, "[")).as_py():
            # Lists of unequal length stay whole, and are reported as cells that are no numbers.
            texts = self._split_vectors(*self._lists()) or texts
        self._require_known_count(texts)
        table = pa.table({**texts, LINE: self._table[LINE]})
        table = missing.without_codes(table, {name: self._declared.of(name) for name in texts})
        texts = {name: table[name].combine_chunks() for name in texts}
        kinds, pieces = dict.fromkeys(texts, "number"), []
        tables = [table[start:end] for start, end in itertools.pairwise(self._starts)]
        profiles = [columns.profile_block(piece, texts) for piece in tables]
        of_features = "comma" if self._decimal_commas else None
        elsewhere = {"number": columns.common_style("number", kinds, profiles) or of_features}
        asked, whole = {"number": self._decimal}, columns.merge_profiles(profiles)
        for name in texts:
            columns.require_one_unit(
                name, [*zip(self._sources, (p[name] for p in profiles), strict=True)]
            )
            self._require_no_code(name, whole[name].ends)
        for source, piece, profile in zip(self._sources, tables, profiles, strict=True):
            styles = columns.choose_styles(source, kinds, profile, asked, elsewhere)
            converted = columns.convert(piece, styles)
            pieces.append(np.stack([converted[name].to_numpy() for name in texts], axis=1))
        problem = f"is not a finite number, as {kind} needs. Mend the cell, or check --task."
        return _with_faults(texts, np.concatenate(pieces), problem)

    def as_flags(self, kind: str) -> Targets:
        if self.columns:
            texts = self._split_columns()
        else:
            spelled, lists, codes = self._lists()
            items = pa.array([item for items in lists for item in items or ()], pa.string())
            all_flags = (np.isfinite(_parse_flags(items)) | parsers.is_missing(items)).all()
            if not (all_flags and (texts := self._split_vectors(spelled, lists, codes))):
                return self._named_in_lists(spelled, lists, codes)
        self._require_known_count(texts)
        values = np.stack([_parse_flags(cells) for cells in texts.values()], axis=1)
        problem = (
            f"is neither 0 nor 1, as a {kind} task needs. Mend or empty the cell, or check --task."
        )
        return _with_faults(texts, values, problem)

    def as_masks(self) -> Targets:
        if not self.are_masks:
            raise InputError(
                f"{self.input_name} has no masks. Pass an .npz with images and masks, or a folder "
                "that has them in images/ and masks/."
            )
        distinct = self._cells.dictionary_encode()
        is_held = np.zeros([len(distinct.dictionary), 256], bool)
        for code, cell in enumerate(distinct.dictionary.to_pylist()):
            is_held[code, [*map(int, cell.split("|"))]] = True
        unlabelled = self._declared.of(self.label)
        values = [
            v for v in np.flatnonzero(is_held.any(axis=0)).tolist() if str(v) not in unlabelled
        ]
        declared = self._main.class_names or []
        if len(values) > MAX_MASK_CLASSES or (declared and max(values) >= len(declared)):
            raise InputError(
                f"The masks of {self.input_name} have {len(values)} different values, up to "
                f"{max(values)}, and there may be {len(declared) or MAX_MASK_CLASSES} classes. "
                "Give each class one value, and not each object. Save masks without blur, as PNG."
            )
        spelled = [declared[value] if declared else str(value) for value in values]
        names = list(self._known) or declared or spelled
        classes = np.full(256, -1, np.int8)
        classes[values] = [names.index(check_choice("class of pixels:", n, names)) for n in spelled]
        by_class = is_held.astype(np.float32) @ (classes[:, None] == np.arange(len(names)))
        return Targets(names, by_class[distinct.indices.to_numpy()], pixel_classes=classes)

    def _unlabelled(self, cells: pa.Array) -> dict[int, str]:
        """Finds the rows whose label is `NA` or the like, unless it is meant as a class."""
        names = pc.unique(cells).to_pylist()
        meant = {*self._known, *(self._main.class_names or ())}
        meant |= {rename.rpartition("=")[2].strip() for rename in self._renames}
        words = [name for name in names if name.lower() in MISSING_CATEGORY and name not in meant]
        has_signs = sum(len(name) == 1 and not name.isalnum() for name in names) > _FEW_SIGNS
        if (
            self._main.has_literal_labels
            or has_signs
            or not self._declared.allows_guess(self.label)
        ):
            return {}
        return {
            row: f"the row has no label in the column {self.label!r}, only {word!r}. Fill it in, "
            f"or name {word!r} in --missing_values to leave such rows out. If it is a class, give "
            f"it another name with --rename_labels."
            for word in words
            for row in np.flatnonzero(pc.equal(cells, word)).tolist()
        }

    def _require_no_class_code(self, cells: pa.Array, names: list[str]) -> None:
        numbers = parsers.parse(pa.array(names, pa.string()), "point")
        if np.isfinite(numbers).all():
            counts = np.bincount(
                pc.index_in(cells, pa.array(names)).drop_null(), minlength=len(names)
            )
            self._require_no_code(self.label, dict(zip(numbers, counts, strict=True)))

    def _require_no_code(self, column: str, ends: missing.Ends) -> None:
        """Asks about a target such as -99, since to guess would either learn it or lose rows."""
        if self._declared.allows_guess(column) and (codes := missing.guessed_codes(ends)):
            raise InputError(
                f"{column!r} in {self.input_name} has {' and '.join(codes)}, far from its other "
                f"values. If that means missing, pass --missing_values={','.join(codes)}. If it is "
                f"real, pass --missing_values {shlex.quote(column + '=')}."
            )

    def _source_of(self, row: int) -> Source:
        return self._sources[np.searchsorted(self._starts, row, side="right") - 1]

    def _class_names(self, cells: pa.Array, advice: str) -> list[str]:
        """Lists the classes outside the server's file, in the file's own order if it has one."""
        cells = cells.filter(self._origins != SERVER_FILE)
        distinct, declared = pc.unique(cells), self._main.class_names
        if len(distinct) > min(MAX_CLASSES, max(20, len(cells) // 2)):
            raise InputError(
                f"{self.label!r} in {self.input_name} has {len(distinct):,} different values in "
                f"{len(cells):,} rows. Pass a --label with classes: the limit is {MAX_CLASSES:,}, "
                f"and two rows a class on average. {advice}"
            )
        names = distinct.to_pylist()
        if declared and len(declared) <= MAX_CLASSES and set(names) <= set(declared):
            return list(dict.fromkeys(declared))
        return sorted_names(names)

    def _split_columns(self) -> Texts:
        self._require_few(len(self.columns))
        return {name: pc.list_element(self._cells, n) for n, name in enumerate(self.columns)}

    def _lists(self) -> tuple[list[str], list[list[str] | None], np.ndarray]:
        """Returns the different cells, the items in each, and which of them each row has."""
        spelled: list[str] = []
        lists, codes = [], []
        for start, end in itertools.pairwise(self._starts):  # each file may have its own spelling
            distinct = self._cells[start:end].dictionary_encode()
            codes.append(len(spelled) + distinct.indices.to_numpy())
            spelled += (cells := distinct.dictionary.to_pylist())
            lists += split_cells(cells)
        return spelled, lists, np.concatenate(codes)

    def _split_vectors(
        self, spelled: list[str], lists: list[list[str] | None], codes: np.ndarray
    ) -> Texts:
        """Makes a target of each place in the lists. It makes none if their lengths differ."""
        widths = {len(items) for items in lists if items}
        if len(widths) != 1 or "[]" in spelled:
            return {}
        self._require_few(width := widths.pop())
        names = [f"{self.label}.{place}" for place in range(width)] if width > 1 else [self.label]
        by_place = zip(*(items or [""] * width for items in lists), strict=True)
        return {
            name: pa.array(cells, pa.string()).take(codes)
            for name, cells in zip(names, by_place, strict=True)
        }

    def _named_in_lists(
        self, spelled: list[str], lists: list[list[str] | None], codes: np.ndarray
    ) -> Targets:
        """Makes a target of each different item, which is 1 in the rows whose list names it."""
        typed = pa.array({item for items in lists for item in items or () if item}, pa.string())
        unified, notes = unify(typed, (), self._known)
        spelling = dict(zip(typed.to_pylist(), unified.to_pylist(), strict=True))
        sets = [items and {spelling[item] for item in items if item} for items in lists]
        names = list(self._known) or sorted_names({item for items in sets for item in items or ()})
        self._require_few(len(names))
        places = {name: place for place, name in enumerate(names)}
        values, faults = np.zeros([len(sets), len(names)], np.float32), {}
        for code, items in enumerate(sets):
            if items is None:
                values[code] = np.nan
            elif unknown := set(items) - places.keys():
                row = int(np.argmax(codes == code))
                faults[row] = f"the model has no label {min(unknown)!r}. Mend the cell."
            else:
                values[code, [places[item] for item in items]] = 1
        if "" in spelled and sets[spelled.index("")] is not None:
            notes.append(
                f"An empty cell in {self.label!r} is taken as a row with none of the labels. "
                "Write NA where the labels are unknown."
            )
        if all(len(items or ()) < 2 for items in sets):
            notes.append("No row has two labels. Separate a row's labels with | or ; or a comma.")
        return Targets(names, values[codes], faults, notes, are_listed=True)

    def _require_known_count(self, texts: Texts) -> None:
        if self._known and len(self._known) != len(texts):
            raise InputError(
                f"{self._main.path} has {len(texts)} targets a row. The model needs "
                f"{len(self._known)}."
            )

    def _require_few(self, targets: int) -> None:
        if not 0 < targets <= min(MAX_CLASSES, MAX_TARGET_VALUES // self.rows):
            raise InputError(
                f"--label of {self._main.path} gives {targets:,} targets for {self.rows:,} rows. "
                f"The limit is 1 to {MAX_CLASSES:,} targets, and {MAX_TARGET_VALUES:,} values in "
                "all. Check --label."
            )


def _parse_flags(cells: pa.Array) -> np.ndarray:
    """Returns 1 for yes and 0 for no, as people spell them, and NaN for anything else."""
    places = pc.index_in(pc.ascii_lower(cells), pa.array(_FLAGS)).fill_null(len(_FLAGS))
    return np.array([*_FLAGS.values(), np.nan], np.float32)[places.to_numpy()]


def _with_faults(texts: Texts, values: np.ndarray, problem: str) -> Targets:
    """Marks as bad each row that has a cell which is filled in, and could not be read."""
    faults: dict[int, str] = {}
    for (name, cells), column in zip(texts.items(), values.T, strict=True):
        for row in np.flatnonzero(np.isnan(column) & ~parsers.is_missing(cells)).tolist():
            faults.setdefault(row, f"{cells[row].as_py()[:60]!r} in the column {name!r} {problem}")
    return Targets(list(texts), values, faults)


def unify(
    labels: pa.Array, renames: Sequence[str], classes: Sequence[str] = ()
) -> tuple[pa.Array, list[str]]:
    """Applies `--rename_labels`, and gives equal labels one spelling. Also returns notes.

    A label takes its spelling in `classes`, or else the shortest and commonest among `labels`.
    """
    distinct = pc.unique(labels)
    new_names = _parse_renames(renames, distinct.to_pylist())
    renamed = [new_names.get(normal_form(name), name) for name in distinct.to_pylist()]
    groups, counts = collections.defaultdict(list), collections.Counter[str]()
    for name, count in zip(
        renamed, pc.value_counts(labels).field("counts").to_pylist(), strict=True
    ):
        counts[name] += count
    for name in dict.fromkeys(
        [*classes, *sorted(renamed, key=lambda name: (len(name), -counts[name], name.swapcase()))]
    ):
        groups[plain_label(name)].append(name)
    known = set(classes)  # a stored model may have both 1 and 1.0 as classes
    final = [name if name in known else groups[plain_label(name)][0] for name in renamed]
    merged = [f"{old!r} as {new!r}" for old, new in zip(renamed, final, strict=True) if old != new]
    notes = [f"Equal labels are one class: {', '.join(merged[:5])}."] if merged else []
    return pa.array(final, pa.string()).take(pc.index_in(labels, distinct)), notes


def plain_label(label: str) -> str:
    """Gives one form to `4` and `4.0`, and to `yes` and `Yes`. `a` and `A`, or `aa` and `Aa`, may
    well be two classes."""
    text = normal_form(" ".join(label.split()) or label)
    is_word = len({letter for letter in text.lower() if letter.isalpha()}) > 1
    is_usual = text in (text.lower(), text.upper(), text.title(), text.capitalize())
    return unicodedata.normalize("NFKC", text).lower() if is_word and is_usual else text


def sorted_names(names: Iterable[str]) -> list[str]:
    """Sorts labels by value if they are all numbers, and otherwise as text."""
    as_text = sorted(names)
    try:
        return sorted(as_text, key=float)
    except ValueError:
        return as_text


def _parse_renames(renames: Sequence[str], labels: list[str]) -> dict[str, str]:
    """Maps each old label's normal form to its new name. Labels such as `<=50K` may hold `=`."""
    known = set(map(normal_form, labels)) if renames else set()
    new_names: dict[str, str] = {}
    for rename in renames:
        cuts = [cut for cut, sign in enumerate(rename[:-1]) if sign == "=" and cut]
        if not cuts:
            raise InputError(f"Can't read {rename!r} in --rename_labels. Write it as old=new.")
        pairs = [(normal_form(rename[:cut].strip()), rename[cut + 1 :].strip()) for cut in cuts]
        old, new = next((pair for pair in reversed(pairs) if pair[0] in known), pairs[0])
        if old not in known:
            check_choice("label in --rename_labels:", old, labels)
        if new_names.setdefault(old, new) != new:
            raise InputError(f"--rename_labels gives {old!r} two new names. Keep one.")
    return new_names
