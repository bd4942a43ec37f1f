"""Judges from a column's name and cells whether it identifies people."""

import enum
import re
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.readers.cells import MISSING_CATEGORY
from pipelines.data.readers.headers import Header, header_of
from pipelines.data.schema import parsers

SOME_VALUES, _MANY_VALUES = 10, 20
_EXAMINED = 500  # distinct cells
_MOSTLY = 0.8
_SHARED_COLUMNS = 2  # one alone may just be the same thing in other words
_MOST_ROWS_A_WORD = 50  # on average. Plain words that repeat more often are categories

# As in patient_012.csv. A year is no person's number.
NUMBERED_PERSON = (
    r"(?i)(?<![a-z])(?:patient|subject|subj|sub|participant|person|user|mrn)"
    r"[ _=-]?(?!(?:19|20)\d\d(?!\d))\d+"
)
_EMAIL = r"[^@\s]+@[^@\s]+\.\w+"
_PHONE = (  # or a social security number. 123 456 789 is an amount
    r"(?=(\D*\d){9})(?!\d{1,3}([ .]\d{3})+$)"
    r"(\+[1-9][\d ()-]+|\(\d{2,5}\)[\d -]+|\d{2,5}([ ./-]\d{2,4}){2,4}|0\d{2,4}[ /-]\d{5,8})"
)
_WORD = r"[^\W\d_a-z](?:[^\W\d_]|['’.-])*"  # it starts with a capital
_FULL_NAME = rf"{_WORD}(,? ((van|von|de|der|da|di|la|bin|al) )*{_WORD}\d*){{1,3}}"
_CODE = r"[A-Za-z]{1,8}[-_ #/]?[A-Za-z]?\d[\w-]*|(?=.*[a-fA-F])[\da-fA-F-]{8,}|\d{2,}-\d{4,}"
_PHONE_DIGITS = 9
_TIME_STAMP = r"1\d{9}(\d{3})?|(19|20)\d\d[01]\d([0-3]\d+)?"  # since 1970, or as 20240131
_GIVEN_NAMES = (
    "aisha|ahmed|alice|ali|amanda|ana|andrea|andrew|anna|anne|anthony|antonio|barbara|ben|betty|"
    "bob|brian|carlos|carol|charles|chris|christopher|daniel|david|deborah|donald|dorothy|edward|"
    "elena|elizabeth|emily|emma|eric|eva|fatima|francesco|george|giulia|hannah|hans|helen|henry|"
    "hiroshi|ivan|jacob|james|jan|jane|jason|jean|jennifer|jessica|joao|john|jose|joseph|joshua|"
    "juan|julia|karen|kenneth|kevin|laura|lena|liam|linda|lisa|luca|lucas|luis|margaret|maria|"
    "marie|martin|mary|matthew|michael|michelle|mohamed|mohammed|muhammad|nancy|noah|olga|oliver|"
    "olivia|omar|patricia|paul|pedro|peter|pierre|priya|rahul|richard|robert|ruth|sandra|sara|"
    "sarah|sofia|sophie|stefan|stephen|steven|susan|thomas|tom|wei|william|yuki|mr|mrs|miss"
)


class Look(enum.Enum):
    """What a column seems to hold. None of these is a feature, unless it proves a category."""

    PERSON = enum.auto()  # it clearly names the row's person
    ID = enum.auto()  # it identifies something, which may be the person
    STAFF = enum.auto()  # it names somebody else
    UNCLEAR = enum.auto()  # if its values repeat, they may be people or categories


def spelled_alike(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Gives one spelling to ids that differ in case, spacing or as 007, 7 and 7.0 do, and empties
    the missing ones. To take two people for one is safe, and to take one for two is not."""
    distinct = pc.unique(cells)
    plain = pc.utf8_lower(pc.utf8_normalize(distinct, "NFKC"))
    plain = pc.replace_substring_regex(plain, r"[\s\p{Cf}]+|\.0+$", "")
    plain = pc.replace_substring_regex(plain, r"^0+(\d)", r"\1")  # as a spreadsheet drops them
    plain = pc.if_else(pc.is_in(plain, pa.array(MISSING_CATEGORY)), "", plain)
    return plain.take(pc.index_in(cells, distinct))


def look_of(column: str, cells: pa.ChunkedArray) -> Look | None:
    """Returns None for an ordinary column. `cells` are text, and may be a sample."""
    values, header = _Values(cells), header_of(column)
    if not values.distinct or values.mostly(r"(?i)[01](\.0)?|y|n|yes|no|true|false"):
        return None
    if header is Header.THING:
        return Look.STAFF if values.mostly(_EMAIL) else None
    is_contact = values.mostly(_EMAIL) or values.mostly(_PHONE)
    has_names = values.mostly(_FULL_NAME) or values.has_given_names
    has_digits, are_some = values.mostly(r".*\d.*"), values.distinct >= SOME_VALUES
    if header is Header.STAFF:
        return Look.STAFF if is_contact or has_names or are_some or values.mostly(_CODE) else None
    if header is Header.PERSON_ID or is_contact or values.mostly(NUMBERED_PERSON):
        return Look.PERSON
    if header is Header.CONTACT and values.mostly(r"(\D*\d){7}.*") and not values.are_dates:
        return Look.PERSON
    if header is Header.PERSON and not values.mostly(r"-?\d*[.,]\d*[1-9]\d*"):
        return Look.PERSON if has_names or has_digits else Look.ID if are_some else None
    if header is Header.RECORD:
        return Look.PERSON if are_some and values.rows > values.distinct else Look.ID
    if header in (Header.FIRST_NAME, Header.LAST_NAME):
        return Look.ID
    if header is Header.ID and (are_some or has_digits):
        return Look.ID
    return _look_of_values(values)


def acting_as_id(columns: Mapping[str, pa.Array], candidates: Iterable[str]) -> str | None:
    """Finds the candidate whose rows share some varied columns and differ in another, as a
    patient's visits share a height and a date of birth. `columns` are text."""
    encoded = {column: cells.dictionary_encode() for column, cells in columns.items()}
    codes = {column: cells.indices.to_numpy().astype(np.int64) for column, cells in encoded.items()}
    for column in sorted(candidates, key=lambda column: -len(encoded[column].dictionary)):
        values, own = encoded[column].dictionary, codes[column]
        is_whole = pc.all(pc.match_substring_regex(values, r"^\w[\w-]*$")).as_py()
        if not (is_whole and _MANY_VALUES <= len(values) <= len(own) / 2):
            continue
        firsts = np.unique(own, return_index=True)[1][own]
        fixed = [other for other, cells in codes.items() if (cells == cells[firsts]).all()]
        varied = [other for other in fixed if 4 * len(encoded[other].dictionary) >= len(values)]
        if len(varied) > _SHARED_COLUMNS and len(fixed) < len(codes):
            return column
    return None


class _Values:
    """The distinct values of a column, without the missing ones."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        values, counts = pc.value_counts(cells).flatten()
        is_filled = pc.invert(pc.is_in(pc.ascii_lower(values), pa.array(MISSING_CATEGORY)))
        values, counts = values.filter(is_filled), counts.filter(is_filled).to_numpy()
        self.distinct, self.rows = len(counts), int(counts.sum())
        self.commonest_share = counts.max(initial=0) / max(self.rows, 1)
        self.examined: list[str] = values[:: self.distinct // _EXAMINED + 1].to_pylist()

    def mostly(self, pattern: str, share: float = _MOSTLY) -> bool:
        misses, match = (1 - share) * len(self.examined), re.compile(pattern).fullmatch
        return all((misses := misses - (not match(text))) >= 0 for text in self.examined)

    @property
    def has_given_names(self) -> bool:
        named = rf"(?i)(.*[\W_])?({_GIVEN_NAMES})([\W_].*)?"
        return self.distinct > 2 and self.mostly(named, 0.3) and not self.are_dates

    @property
    def are_dates(self) -> bool:
        cells = pa.array(self.examined, pa.string())
        days = [parsers.parse(cells, style) for style in parsers.STYLES["date"]]
        return bool(np.isfinite(days).any(axis=0).mean() > 0.5)


def _look_of_values(values: _Values) -> Look | None:
    """Judges a column whose name says nothing. People have about as many rows as each other,
    while a few categories usually hold most rows."""
    if values.has_given_names:
        return Look.ID
    if values.distinct < SOME_VALUES or values.commonest_share > 0.2:
        return None
    if len(set(map(len, values.examined))) == 1 and values.mostly(r"[0-9]{5,}", 1):
        return _look_of_numbers(values)
    is_many = values.distinct >= _MANY_VALUES
    is_code = values.mostly(_CODE) and (is_many or values.mostly(r"(\D*\d){3}.*"))
    is_thin = values.commonest_share <= 0.1 and values.rows <= _MOST_ROWS_A_WORD * values.distinct
    are_words = is_many and is_thin and values.mostly(r"[^\W\d_].*")
    is_unclear = is_code or are_words or values.mostly(_FULL_NAME)
    return Look.UNCLEAR if is_unclear and not values.are_dates else None


def _look_of_numbers(values: _Values) -> Look | None:
    """Judges whole numbers of one width. Measurements repeat where they lie close together, and
    then most often in the middle."""
    if values.mostly(r"\d+00", 0.5) or values.mostly(_TIME_STAMP):
        return None
    if (width := len(values.examined[0])) >= _PHONE_DIGITS:
        return Look.ID
    numbers = list(map(int, values.examined))
    are_far_apart = max(numbers) - min(numbers) > 20 * values.distinct
    are_even = width > 5 and values.commonest_share * values.distinct <= 2
    return Look.UNCLEAR if are_far_apart or are_even else None
