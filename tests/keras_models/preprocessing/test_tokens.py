import numpy as np
import tensorflow as tf

from keras_models.preprocessing.tokenizer import Tokenizer
from support.published import PIECES

CUTS = {
    "": "",
    "Unaffable CAFÉ!good": "un ##aff ##able cafe ! good",
    "cafe\u0301\xa0go\u200bod\x00\n": "cafe good",
    "unaffx 😀 bad😀 bad": "[UNK] [UNK] [UNK] bad",
    "ΣΣ a北a": "σ ##σ a 北 a",
    "a" * 101: "[UNK]",
    "unaffable " * 9: "un ##aff ##able un ##aff ##able",
    "[SEP]": "[UNK] [UNK] [UNK]",
    b"ba\xffd": "bad",
}


def test_text_is_cut_as_bert_cuts_it():
    found = Tokenizer(8, PIECES)(tf.constant(list(CUTS))).numpy()
    for ids, pieces in zip(found, CUTS.values(), strict=True):
        expected = [PIECES.index(piece) for piece in ["[CLS]", *pieces.split(), "[SEP]"]]
        assert ids.tolist() == expected + [0] * (8 - len(expected))
    assert Tokenizer(4, PIECES, cased=True)(tf.constant(["Good good"]))[0, 1] == 1


def test_without_a_vocabulary_words_are_hashed_to_ids_that_never_change():
    tokenizer = Tokenizer(3)
    found = tokenizer(tf.constant(["Café, cafe more", ""])).numpy()
    word, comma = 1 + tf.strings.to_hash_bucket_fast(["cafe", ","], 16383).numpy()
    np.testing.assert_array_equal(found, [[word, comma, word], [0, 0, 0]])
    assert tokenizer(tf.zeros([0], tf.string)).shape == (0, 3)
