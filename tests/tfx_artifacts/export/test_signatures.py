import dataclasses
import sys

import numpy as np
import pytest
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.experts.routing import Routing
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import with_fixed
from keras_models.predictors.routed import RoutedExperts
from keras_models.preprocessing.encoders import Encoder, WindowEncoder
from pipelines.deployment.export import write_export
from pipelines.loading.trained_model import trained_model
from pipelines.runs.run import Run
from support import files, models, processes
from support.serving import ROWS
from tfx_artifacts.export.saved_model import Export, warmup_requests
from tfx_artifacts.export.session import Session
from tfx_artifacts.export.signatures import Servable
from tfx_artifacts.export.text_signatures import TextServable
from tfx_artifacts.export.writer import write_saved_model


@pytest.fixture(scope="module")
def routed_model(routed_run, tmp_path_factory):
    """An export that uses class means, whichever correction its run has chosen."""
    model, folder = trained_model(Run(routed_run)), tmp_path_factory.mktemp("with_means")
    fitted = model.parameters.fixed["adaptation"]
    strengths = fitted.strengths._replace(label_mix=np.float32(1), class_means=np.float32(1))
    parameters = with_fixed(model.parameters, adaptation=fitted._replace(strengths=strengths))
    return write_export(dataclasses.replace(model, parameters=parameters), folder / "1").parent


@pytest.fixture(scope="module")
def loaded(routed_model):
    return tf.saved_model.load(str(routed_model / "1"))


def test_serving_default_answers_each_row_as_if_it_came_alone(loaded):
    serve = loaded.signatures["serving_default"]
    together = serve(**ROWS)
    assert set(together) == {"probabilities", "class_id", "label", "expert"}
    assert together["label"].numpy().tolist()[:2] == [b"well", b"ill"]
    for at in range(4):
        alone = serve(**{name: cells[at : at + 1] for name, cells in ROWS.items()})
        models.assert_close(
            alone["probabilities"][0].numpy(), together["probabilities"][at].numpy()
        )


def test_a_route_can_be_kept_and_used_again(loaded, routed_model):
    route = loaded.signatures["route"](**ROWS)
    shapes = {name: tuple(tensor.shape) for name, tensor in route.items()}
    assert shapes.pop("class_means")[:2] == (1, 2) and shapes.pop("class_means_weight") == (1,)
    assert shapes == {"experts": (1, 2), "scores": (1, 2), "label_mix": (1, 2), "model_id": (1,)}
    assert route["model_id"].numpy()[0].decode() == Export(routed_model).manifest["model_id"]
    expected = loaded.signatures["zero_shot"](**ROWS)
    for copies in (1, 4):
        given = {name: tf.repeat(tensor, copies, 0) for name, tensor in route.items()}
        models.assert_same(loaded.signatures["with_experts"](**ROWS, **given), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_id": ["other"]}, "another model"),
        ({"experts": [[0, 3]]}, "from 0 to 2"),
        ({"experts": [[0, 1], [1, 2]]}, "one client"),
        ({"label_mix": [[-1.0, 2.0]]}, "positive"),
        ({"class_means_weight": [float("nan")]}, "from 0 to 1"),
    ],
)
def test_a_bad_route_is_refused(loaded, change, reason):
    route = {**loaded.signatures["route"](**ROWS), **{k: tf.constant(v) for k, v in change.items()}}
    with pytest.raises(tf.errors.InvalidArgumentError, match=reason):
        loaded.signatures["with_experts"](**ROWS, **route)


def test_a_client_like_no_other_is_unfamiliar_and_still_gets_its_scores(loaded, routed_model):
    export = Export(routed_model)
    _, age, dose, ward, _ = zip(*files.clinic_rows(60, seed=1)[1:], strict=True)
    doses = np.float32([cell or "nan" for cell in dose])
    usual = {"age_years": np.float32(age), "dose": doses, "ward": np.array(ward)}
    strange = {**usual, "dose": doses * np.nan, "ward": np.char.replace(ward, "east", "E")}
    session = export.session()
    assert export.is_familiar(session, usual) and not export.is_familiar(session, strange)
    assert loaded.signatures["is_familiar"](**strange)["familiar"].numpy().tolist() == [False]
    assert loaded.signatures["route"](**strange)["scores"].numpy().sum() > 0


@pytest.mark.parametrize("name", ["serving_default", "zero_shot"])
def test_no_rows_give_no_rows(loaded, name):
    found = loaded.signatures[name](**{key: tf.constant(cells)[:0] for key, cells in ROWS.items()})
    assert found["probabilities"].shape == (0, 2)


def test_an_export_needs_only_tensorflow(routed_model):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["keras_models", "tff_algos", "tfx_artifacts", "tensorflow_federated"]))
import tensorflow as tf
model = tf.saved_model.load({str(routed_model / "1")!r})
row = dict(age_years=tf.constant([80.0]), dose=tf.constant([4.0]), ward=tf.constant([""]))
print(model.signatures["zero_shot"](**row)["label"].numpy(), model.classes.numpy())
"""
    assert processes.run(sys.executable, "-c", program).stdout == "[b'ill'] [b'ill' b'well']\n"


def test_a_column_may_have_the_name_of_another_input(tmp_path):
    number = {"type": "number", "mean": 0.0, "scale": 1.0, "flag_missing": False}
    encoder = Encoder([{"input": name, **number} for name in ("budget", "class_means")])
    small, large = (Network(ModelSpec(name, (2,), 2).build()) for name in ("mlp-2", "mlp-9"))
    routed = RoutedExperts(small, small, Routing(2, 1, False), adapt=True, other_networks=[large])
    predictor = Adapted(routed)
    ones = tf.nest.map_structure(
        lambda spec: np.ones(spec.shape, spec.dtype.as_numpy_dtype), predictor.parameter_spec
    )
    servable = Servable(encoder, predictor, ones, ["a", "b"], "id")
    write_saved_model(servable, tmp_path, {})

    rows = {name: tf.constant([1.0, 2.0]) for name in encoder.input_spec}
    budget = tf.constant([routed.least_budget], tf.int64)
    signatures, session = tf.saved_model.load(str(tmp_path)).signatures, Session(tmp_path)
    route = signatures["route_within_budget"](**rows, budget_=budget)
    assert "class_means_" in route
    assert signatures["with_experts"](**rows, **route)["expert"].numpy().tolist() == [0, 0]
    for request in warmup_requests(tmp_path):
        inputs = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
        session.run(request.model_spec.signature_name, inputs)


def test_a_route_or_a_budget_that_is_stated_once_serves_several_texts(random):
    encoder = WindowEncoder([{"input": "text", "type": "text", "tokenizer": {"length": 4}}])
    small, large = (Network(encoder.spec_of(name, 0).build()) for name in ("gpt-1-4", "gpt-1-8"))
    routed = RoutedExperts(small, small, Routing(2, 1, False), adapt=False, other_networks=[large])
    parameters = tf.nest.map_structure(
        lambda spec: random.uniform(0.1, 1, spec.shape).astype(spec.dtype.as_numpy_dtype),
        routed.parameter_spec,
    )
    servable = TextServable(encoder, routed, parameters, "id")
    texts, budget = tf.constant(["a text", "b"]), tf.constant([routed.least_budget], tf.int64)
    route = servable.functions["route_within_budget"](text=texts, budget=budget)
    del route["scores"]
    answer = servable.functions["with_experts"](text=texts, **route)
    assert answer["expert"].numpy().tolist() == [0, 0]


def test_a_client_may_state_its_label_mix(loaded):
    def ill(mix):
        found = loaded.signatures["with_label_mix"](**ROWS, label_mix=tf.constant(mix))
        return found["probabilities"].numpy()[:, 0]

    assert all(ill([[9.0, 1.0]]) > ill([[1.0, 9.0]])) and not ill([[0.0, 1.0]]).any()
    for mix, reason in ([[[0.0, 0.0]], "one above"], [[[1.0, 2.0], [2.0, 1.0]], "one client"]):
        with pytest.raises(tf.errors.InvalidArgumentError, match=reason):
            ill(mix)
