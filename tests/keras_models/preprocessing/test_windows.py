import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from keras_models.preprocessing.encoders import WindowEncoder
from support import gpt2

CUTS = {
    "": "",
    "the the": "t he Ġthe",
    "aaaaaaa": "aaaa aa a",
    "a\n\n\nb\n\n c\n\n": "a ĊĊ Ċ b ĊĊ Ġ c ĊĊ",
    "he's 's   the": "he 's Ġ' s ĠĠ Ġthe",
    "ée12": "Ã© e 12",
    b"a\xff": "a ï ¿ ½",
}


def encoder(**tokenizer):
    return WindowEncoder([{"input": "text", "type": "text", "tokenizer": tokenizer}])


@pytest.fixture(scope="module")
def pairs():
    return encoder(length=4, pieces=gpt2.PIECES, merges=gpt2.MERGES, end=gpt2.END)


def test_text_is_cut_as_gpt2_cuts_it(pairs):
    tokenized = pairs.tokenize(list(CUTS)).to_list()
    assert [" ".join(gpt2.PIECES[token] for token in ids) for ids in tokenized] == list(
        CUTS.values()
    )
    assert pairs.tokenize([""]).to_list() == [[]]


@hypothesis.given(strategies.lists(strategies.text() | strategies.text("a the's\n"), max_size=3))
def test_the_windows_hold_every_byte_once(pairs, texts):
    _, y, owners = (tensor.numpy() for tensor in pairs.windows(np.array(texts, object)))
    for number, text in enumerate(texts):
        ids, sizes = y[owners == number].reshape(-1, 2).T
        assert pairs.tokenizer.decode(ids[sizes > 0]).numpy().decode() == text
        assert sizes.sum() == len(text.encode()) + 1


def test_each_target_is_the_token_after_its_input():
    x, y, owners = encoder(length=3).windows(["abcd", "", "xy"])
    a, b, c, d, end = *b"abcd", 256
    assert x.numpy().tolist() == [[end, a, b], [c, d, end], [end] * 3, [end, *b"xy"]]
    assert y[..., 0].numpy().tolist() == [[a, b, c], [d, end, 0], [end, 0, 0], [*b"xy", end]]
    assert y[..., 1].numpy().tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 1, 1]]
    assert owners.numpy().tolist() == [0, 0, 1, 2]
