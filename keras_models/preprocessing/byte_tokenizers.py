"""Tokenisers that lose nothing of a text, in TensorFlow's core ops: bytes, and GPT-2's byte pairs.

A token is a run of UTF-8 bytes. One more token, `end`, stands before and after each text.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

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
