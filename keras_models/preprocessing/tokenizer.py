"""Turns text into token ids with TensorFlow's core ops, so that an export needs nothing else.

`Tokenizer` is for classifiers. It finds words as BERT does, and cuts them into a vocabulary's
pieces, or else hashes them. Its id 0 pads a row.

The other two are for next tokens, and lose nothing of a text. Their tokens are runs of UTF-8 bytes,
and one more token, `end`, stands before and after each text.
"""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
_HASHED = 2**14
_LONGEST_WORD = 100
_SPACES = r"[\t\n\r\p{Z}]"
_DROPPED = r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}]"
_PUNCTUATION = r"[:punct:]\p{P}"
_CHINESE = (
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}"
    r"\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}"
)
_SPACE = r"\t-\r\x{85}\p{Z}"
_WORD = rf"\p{{L}}+|\p{{N}}+|[^{_SPACE}\p{{L}}\p{{N}}]+"
# GPT-2's pattern looks ahead, to part a run of spaces from its last one. RE2 can't, so each match
# here takes a run together with the word after it, and the groups are the pieces.
_PIECES = (
    rf"([{_SPACE}]*)( (?:{_WORD}))"
    rf"|(?:([{_SPACE}]*)([{_SPACE}]))?('s|'t|'re|'ve|'m|'ll|'d|{_WORD})"
    rf"|([{_SPACE}]+)"
)
_CUT = b"\xff"  # no UTF-8 text holds this byte
_BYTES = [bytes([value]) for value in range(256)]


class Tokenizer:
    """By default it keeps accents just if it keeps case, and takes each Chinese character alone."""

    def __init__(
        self,
        length: int,
        wordpieces: Sequence[str] = (),
        cased: bool = False,
        accented: bool | None = None,
        splits_chinese: bool = True,
    ) -> None:
        self._length, self._alone = length, f"[{_PUNCTUATION}{_CHINESE * splits_chinese}]"
        self._foldings = _foldings(cased, cased if accented is None else accented)
        self.tokens = len(wordpieces) or _HASHED
        self._folded = _Table(list(self._foldings)) if self._foldings else None
        self._pieces = _Table(wordpieces) if wordpieces else None
        self._longest = max(map(len, wordpieces), default=0)
        self._special = [wordpieces.index(name) for name in SPECIAL[1:] if wordpieces]

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        """Returns the ids of each text, cut or padded, as int32 [rows, length]."""
        words = self._words(texts)[:, : self._length]
        if self._pieces is None:
            hashed = tf.strings.to_hash_bucket_fast(words.values, _HASHED - 1)
            ids = words.with_values(1 + tf.cast(hashed, tf.int32))
        else:
            distinct, places = tf.unique(words.values)
            ids = words.with_values(tf.gather(self._cut(distinct, self._pieces), places))
            first, last = (tf.fill([tf.shape(texts)[0], 1], id) for id in self._special[1:])
            ids = tf.concat([first, ids.merge_dims(1, 2)[:, : self._length - 2], last], axis=1)
        return ids.to_tensor(shape=[None, self._length])

    def _words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        letters = tf.strings.unicode_split(texts, "UTF-8")  # a bad byte becomes U+FFFD
        if self._folded is not None:
            index = self._folded.find(letters.values)
            folded = tf.gather(list(self._foldings.values()), tf.maximum(index, 0))
            letters = letters.with_values(tf.where(index < 0, letters.values, folded))
        texts = tf.strings.reduce_join(letters, axis=1)
        for pattern, rewrite in ((_SPACES, " "), (_DROPPED, ""), (self._alone, r" \0 ")):
            texts = tf.strings.regex_replace(texts, pattern, rewrite)
        return tf.strings.split(texts)

    def _cut(self, words: tf.Tensor, pieces: "_Table") -> tf.RaggedTensor:
        """Cuts words by WordPiece, which repeatedly takes the longest piece that fits. A word
        that can't be finished becomes one unknown token."""
        lengths, sizes = tf.strings.length(words, unit="UTF8_CHAR"), tf.range(1, self._longest + 1)

        def step(
            pending: tf.Tensor, starts: tf.Tensor, owners: tf.Tensor, ids: tf.Tensor
        ) -> object:
            """Adds the next piece of each `pending` word to `ids`, or -1 if none fits."""
            word, start = (
                tf.repeat(tensor, self._longest) for tensor in (tf.gather(words, pending), starts)
            )
            heads = tf.strings.substr(word, start, tf.tile(sizes, tf.shape(pending)), "UTF8_CHAR")
            matches = pieces.find(tf.where(start > 0, "##", "") + heads)
            matches = tf.reshape(matches, [-1, self._longest])
            matches = tf.where(tf.gather(lengths, pending)[:, None] > _LONGEST_WORD, -1, matches)
            best = tf.argmax(tf.where(matches < 0, 0, sizes), axis=1, output_type=tf.int32)
            piece, ends = tf.gather(matches, best, batch_dims=1), starts + best + 1
            going = (piece >= 0) & (ends < tf.gather(lengths, pending))
            return (
                pending[going],
                ends[going],
                tf.concat([owners, pending], 0),
                tf.concat([ids, piece], 0),
            )

        everyone, nothing = tf.range(tf.size(words)), tf.zeros([0], tf.int32)
        *_, owners, ids = tf.while_loop(
            lambda pending, *_: tf.size(pending) > 0,
            step,
            (everyone, tf.zeros_like(everyone), nothing, nothing),
            shape_invariants=(tf.TensorShape([None]),) * 4,
        )
        failed = tf.math.unsorted_segment_min(ids, owners, tf.size(words)) < 0
        kept = (ids < 0) | ~tf.gather(failed, owners)
        owners, ids = owners[kept], tf.where(ids < 0, self._special[0], ids)[kept]
        counts = tf.math.unsorted_segment_sum(tf.ones_like(ids, tf.int64), owners, tf.size(words))
        return tf.RaggedTensor.from_row_lengths(
            tf.gather(ids, tf.argsort(owners, stable=True)), counts, validate=False
        )


class _Table:
    """Finds strings in a list. Unlike `tf.lookup`'s tables, it needs no setting up."""

    def __init__(self, keys: Sequence[str]) -> None:
        prints = _fingerprints(tf.constant(list(keys))).numpy()
        self._places = np.argsort(prints, kind="stable").astype(np.int32)
        self._prints = prints[self._places]

    def find(self, strings: tf.Tensor) -> tf.Tensor:
        """Returns each string's last index in the list, or -1 if it is not there."""
        known, asked = tf.constant(self._prints), _fingerprints(strings)
        index = tf.maximum(tf.searchsorted(known, asked, "right") - 1, 0)
        return tf.where(
            tf.equal(tf.gather(known, index), asked), tf.gather(self._places, index), -1
        )


def _fingerprints(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(strings, 2**63 - 1)


@functools.cache
def _foldings(cased: bool, accented: bool) -> dict[str, str]:
    """Maps each letter to its form without case or accents, or both, where that differs. As in
    BERT's reference, context is ignored, so a final Σ becomes σ."""

    def folded(letter: str) -> str:
        if not accented:
            parts = unicodedata.normalize("NFD", letter)
            letter = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        return letter if cased else "".join(map(str.lower, letter))

    letters = map(chr, (*range(0x20000), *range(0x2F800, 0x2FA20), *range(0xE0100, 0xE01F0)))
    return {letter: new for letter in letters if (new := folded(letter)) != letter}


class ByteTokenizer:
    """Each byte is a token, whose id is its value."""

    def __init__(self) -> None:
        self._spellings, self.end = [*_BYTES, b""], len(_BYTES)

    @property
    def tokens(self) -> int:
        return len(self._spellings)

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Returns int32 [texts, (tokens)]."""
        return _bytes_of(_valid(texts))

    def sizes(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the bytes in each token. `end` counts as one, as a line's end would."""
        return tf.gather(np.array([len(token) or 1 for token in self._spellings], np.int32), ids)

    def decode(self, ids: tf.Tensor) -> tf.Tensor:
        """Joins the last axis of `ids` into text. A broken character becomes U+FFFD."""
        return _valid(tf.strings.reduce_join(tf.gather(self._spellings, ids), axis=-1))


class BytePairTokenizer(ByteTokenizer):
    """Cuts a text into words, and joins each word's bytes pair by pair, in the order of `merges`.

    `pieces` are the tokens by id, and `merges` are pairs of them with a space between, both as in
    GPT-2's files. A text that spells out a special token is read as plain text.
    """

    def __init__(self, pieces: Sequence[str], merges: Sequence[str], end: int) -> None:
        ids = {piece: index for index, piece in enumerate(pieces)}
        values = {letter: value for value, letter in enumerate(byte_letters())}
        self._spellings = [
            b"" if index == end else bytes(values[letter] for letter in piece if letter in values)
            for index, piece in enumerate(pieces)
        ]
        self.end, self._first_ids = end, np.array([ids[letter] for letter in values], np.int32)
        pairs = [merge.split(" ") for merge in merges]
        keys = np.array([ids[left] * len(pieces) + ids[right] for left, right in pairs], np.int64)
        self._keys, ranks = np.unique(keys, return_index=True)
        self._ranks = ranks.astype(np.int32)
        self._merged = np.array([ids[left + right] for left, right in pairs], np.int32)

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor:
        rewrite = b"".join(b"\\%d%s" % (group, _CUT) for group in range(1, 7))
        words = tf.strings.split(tf.strings.regex_replace(_valid(texts), _PIECES, rewrite), _CUT)
        distinct, places = tf.unique(words.values)
        return words.with_values(tf.gather(self._merge(distinct), places)).merge_dims(1, 2)

    def _merge(self, words: tf.Tensor) -> tf.RaggedTensor:
        """In each step, every word joins its best pair wherever that occurs."""
        keys, known_ranks, merged = map(tf.constant, (self._keys, self._ranks, self._merged))
        no_merge, count = len(self._merged), tf.size(words, tf.int64)

        def step(_: tf.Tensor, ids: tf.Tensor, owners: tf.Tensor) -> tuple[tf.Tensor, ...]:
            pairs = tf.cast(ids[:-1], tf.int64) * self.tokens + tf.cast(ids[1:], tf.int64)
            index = tf.minimum(tf.searchsorted(keys, pairs), tf.size(keys) - 1)
            known = tf.equal(tf.gather(keys, index), pairs) & tf.equal(owners[:-1], owners[1:])
            ranks = tf.where(known, tf.gather(known_ranks, index), no_merge)
            ranks = tf.concat([ranks, [no_merge]], 0)
            best = tf.gather(tf.math.unsorted_segment_min(ranks, owners, count), owners)
            joins = _without_overlaps(tf.equal(ranks, best) & (ranks < no_merge))
            ids = tf.where(joins, tf.gather(merged, tf.minimum(ranks, no_merge - 1)), ids)
            kept = ~tf.roll(joins, 1, axis=0)
            return tf.reduce_any(joins), ids[kept], owners[kept]

        letters = _bytes_of(words)
        _, ids, owners = tf.while_loop(
            lambda going, *_: going,
            step,
            (
                tf.size(letters.values) > 0,
                tf.gather(self._first_ids, letters.values),
                letters.value_rowids(),
            ),
            shape_invariants=(tf.TensorShape([]), *[tf.TensorShape([None])] * 2),
        )
        return tf.RaggedTensor.from_value_rowids(ids, owners, count, validate=False)


def byte_letters() -> list[str]:
    """Returns the letter that stands for each byte in GPT-2's files."""
    hidden = [*range(33), *range(127, 161), 173]
    return [chr(256 + hidden.index(value) if value in hidden else value) for value in range(256)]


def _without_overlaps(joins: tf.Tensor) -> tf.Tensor:
    """Keeps every second pair of a run of neighbours, so that `aaa` becomes `aa a`."""
    places, runs = tf.range(tf.size(joins)), tf.cumsum(tf.cast(~joins, tf.int32), exclusive=True)
    starts = tf.gather(tf.math.segment_min(places, runs), runs)
    return joins & tf.equal((places - starts) % 2, 0)


def _valid(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")


def _bytes_of(texts: tf.Tensor) -> tf.RaggedTensor:
    values = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8), tf.int32)
    lengths = tf.cast(tf.strings.length(texts), tf.int64)
    return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
