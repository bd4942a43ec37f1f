"""Explanations of models that are plain functions, beside their Shapley values by definition."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from keras_models.base.errors import InputError
from support.shapley import by_definition
from tfx_artifacts.export import explanation
from tfx_artifacts.export.explanation import Explainer, Explanation, reference_cell


def manifest(columns, kind="regression", names=("y",)):
    """The reference row has 1 in each column."""
    usual = {"type": "number", "low": -2, "high": 4, "magnitude": 1}
    features = [{"input": f"x{n}", **usual} for n in range(columns)]
    return {"features": features, "classes": [*names], "task": {"kind": kind}}


def explain(model, x, *task, **settings):
    """Returns the heading of the explained number, and the explanation of the rows `x`."""

    def predict(inputs):
        return model(np.stack([*inputs.values()], axis=1))

    explainer = Explainer(manifest(x.shape[1], *task), **settings)
    inputs, output = dict(zip(explainer.reference, np.float32(x).T, strict=True)), model(x)
    parts = explainer.explain(predict, inputs, output)
    return explainer.explained(output)[0], Explanation.joined(parts)


def as_regression(function):
    return lambda x: {"prediction": function(x)[:, None]}


@pytest.mark.parametrize("columns", [1, 10, 11, 300])
def test_a_model_of_single_columns_and_pairs_gets_its_closed_form(columns, random):
    slopes, x = random.normal(size=columns), random.normal(size=(3, columns))
    pairs = np.triu(random.normal(size=(columns, columns)), 1) / columns
    model = as_regression(lambda x: 5 + (x - 1) @ slopes + ((x - 1) @ pairs * (x - 1)).sum(axis=1))
    heading, found = explain(model, x, orders=2)
    expected = (x - 1) * (slopes + (x - 1) @ (pairs + pairs.T) / 2)
    np.testing.assert_allclose(found.contributions, expected, atol=1e-5)
    assert heading == "prediction" and found.baseline.tolist() == [5] * 3


def test_sampled_values_add_up_and_approach_the_exact_ones(random):
    weights, x = random.normal(size=(11, 4)), random.normal(size=(2, 11))
    x[0, 3] = 1

    def network(x):
        return expit(np.tanh(x @ weights / 2).sum(axis=1))

    exact, errors = [by_definition(network, row, np.ones(11)) for row in x], []
    for orders in (4, 128, 256):  # the last costs as much as all coalitions
        _, found = explain(as_regression(network), x, orders=orders)
        np.testing.assert_allclose(found.baseline + found.contributions.sum(1), network(x), 1e-5)
        assert found.contributions[0, 3] == 0
        errors.append(np.abs(found.contributions - exact).max())
    assert errors[2] < 1e-6 < errors[1] < min(0.02, errors[0] / 2)


def test_neither_the_other_rows_nor_the_size_of_a_call_change_an_explanation(random, monkeypatch):
    weights, x, sizes = random.normal(size=12), random.normal(size=(50, 12)), []
    model = as_regression(lambda x: sizes.append(len(x)) or np.tanh(x @ weights))
    _, together = explain(model, x)
    monkeypatch.setattr(explanation, "_MAX_CELLS", 12 * 100)
    sizes.clear()
    _, apart = explain(model, x[[40, 7]])
    np.testing.assert_allclose(apart.contributions, together.contributions[[40, 7]], atol=1e-6)
    assert max(sizes) == 100


@pytest.mark.parametrize(
    "kind, names, name, heading, number",
    [
        ("classification", "ab", None, "probability_b", lambda z: softmax(z, 1)[:, 1]),
        ("classification", "abc", None, "probability", lambda z: softmax(z, 1)[:, 2]),
        ("classification", "abc", "a", "probability_a", lambda z: softmax(z, 1)[:, 0]),
        ("multilabel", "abc", None, "probability", lambda z: expit(z * [-1, 1, 1]).prod(1)),
        ("multilabel", "abc", "b", "probability_b", lambda z: expit(z[:, 1])),
        ("regression", "abc", None, "prediction_a", lambda z: z[:, 0]),
        ("regression", "abc", "c", "prediction_c", lambda z: z[:, 2]),
        ("regression", "a", "a", "prediction", lambda z: z[:, 0]),
    ],
)
def test_the_number_that_is_explained(kind, names, name, heading, number):
    """The row's predicted label differs from that of the reference row."""
    weights = np.array([[2.0, 0, -1], [1, -1, -2], [0, 1, 1]])[:, : len(names)]
    row = np.array([-1, 0.5, 2])

    def model(x):
        z = x @ weights
        return {
            "classification": {"probabilities": softmax(z, 1), "class_id": z.argmax(1)},
            "multilabel": {"probabilities": expit(z), "predicted": np.int32(z > 0)},
            "regression": {"prediction": z},
        }[kind]

    found_heading, found = explain(model, row[None], kind, names, name=name)
    expected = by_definition(lambda x: number(x @ weights), row, np.ones(3))
    assert found_heading == heading
    np.testing.assert_allclose(found.contributions[0], expected, atol=1e-6)


def test_a_long_text_is_repeated_only_a_few_times_in_a_call():
    described = manifest(6)
    described["features"].append({"input": "note", "type": "text"})
    inputs = {f"x{n}": np.float32([1]) for n in range(6)}
    inputs["note"], sizes = np.array(["a" * 10**6], object), []

    def predict(rows):
        sizes.append(len(rows["note"]))
        return {"prediction": np.float32([[len(text)] for text in rows["note"]])}

    found = Explanation.joined(Explainer(described).explain(predict, inputs, predict(inputs)))
    assert found.contributions.tolist() == [[0] * 6 + [10**6]] and max(sizes) == 4


def test_the_reference_is_a_typical_value_or_else_a_missing_one():
    def number(low, high, magnitude):
        return reference_cell({"type": "number", "low": low, "high": high, "magnitude": magnitude})

    def category(vocabulary, share):
        return reference_cell(
            {"type": "category", "vocabulary": vocabulary, "unknown_share": share}
        )

    assert [number(15, 82, 40), number(-3, 3, 0.625), number(-50, 110, 10)] == [48.5, 0, 10]
    assert np.isnan(number(None, None, None))
    assert category(["", "west", "east"], 0) == "west"
    assert category(["east", "west"], None) == category([], 1) == category(None, None) == ""


def test_what_cannot_be_explained_is_refused():
    with pytest.raises(InputError, match="reads images"):
        Explainer(
            {**manifest(1), "features": [{"input": "inputs", "type": "image", "shape": [4, 4, 1]}]}
        )
    with pytest.raises(InputError, match="is for next_token"):
        Explainer(manifest(1, "next_token"))

    def by_its_client(x):
        return {"probabilities": softmax(x - x.mean(axis=0), 1), "class_id": x.argmax(1)}

    with pytest.raises(InputError, match="depend on the other rows"):
        explain(by_its_client, np.array([[3.0, 0], [5, 1]]), "classification", "ab")
