import base64
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tensorflow_serving import apis
from tensorflow_serving.apis import get_model_metadata_pb2, model_service_pb2_grpc

import pipelines
from support import files, models
from support.serving import COLUMNS, MODEL, ROWS, request, serving

PREDICT = f"{MODEL}:predict"
ROW = {"age_years": 50, "dose": 2.5, "ward": "east"}


@pytest.fixture(scope="module")
def client(routed_model):
    with serving(routed_model / "1", max_request_megabytes=1, max_request_rows=500) as client:
        yield client


@pytest.fixture(scope="module")
def loaded(routed_model):
    return tf.saved_model.load(str(routed_model / "1"))


def assert_answer(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        if name == "model_id":  # the class means that follow the id may differ in the last bit
            assert np.array(found[name], str)[0][:17] == tensor.numpy()[0].decode()[:17]
        elif tensor.dtype == tf.string:
            assert np.char.encode(np.array(found[name], str)).tolist() == tensor.numpy().tolist()
        else:
            models.assert_close(np.array(found[name]), tensor.numpy(), 1e-6)


@pytest.mark.parametrize("name", ["serving_default", "zero_shot", "route", "with_experts"])
def test_rows_columns_and_grpc_give_the_answers_of_the_saved_model(client, loaded, name):
    inputs, columns = dict(ROWS), dict(COLUMNS)
    if name == "with_experts":
        (route,) = client.predict(signature_name="route", instances=[ROW])["predictions"]
        columns |= {key: [value] * 4 for key, value in route.items()}
        inputs |= {key: tf.constant(columns[key]).numpy() for key in route}
    expected = loaded.signatures[name](**{key: tf.constant(cells) for key, cells in inputs.items()})

    assert_answer(client.predict(signature_name=name, inputs=columns)["outputs"], expected)
    instances = [
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ]
    rows = client.predict(signature_name=name, instances=instances)["predictions"]
    assert_answer({key: [row[key] for row in rows] for key in rows[0]}, expected)
    response = client.stub.Predict(request(inputs, name))
    assert_answer(
        {key: tf.make_ndarray(tensor) for key, tensor in response.outputs.items()}, expected
    )
    assert (response.model_spec.version.value, response.model_spec.signature_name) == (1, name)


def test_null_is_missing_and_b64_is_text(client):
    plain = client.predict(inputs={"age_years": [np.nan, 9], "dose": [1, 2], "ward": ["", "east"]})
    east = {"b64": base64.b64encode(b"east").decode()}
    spelled = {"age_years": [None, 9], "dose": [1, 2.0], "ward": [None, east]}
    assert client.predict(inputs=spelled) == plain


def test_grpc_filters_outputs_and_answers_in_the_typed_fields(client):
    outputs = client.stub.Predict(request(output_filter=["probabilities"])).outputs
    assert (list(outputs), len(outputs["probabilities"].float_val)) == (["probabilities"], 8)


def test_status_metadata_health_and_metrics(client):
    ok = {"error_code": "OK", "error_message": ""}
    status = {"model_version_status": [{"version": "1", "state": "AVAILABLE", "status": ok}]}
    assert client.ask(MODEL) == client.ask(f"{MODEL}/versions/1") == (200, status)
    metadata = client.ask(f"{MODEL}/versions/1/metadata")[1]
    assert metadata["model_spec"] == {"name": "clinics", "signature_name": "", "version": "1"}
    dose = metadata["metadata"]["signature_def"]["signature_def"]["route"]["inputs"]["dose"]
    assert (dose["dtype"], dose["tensor_shape"]["dim"][0]["size"]) == ("DT_FLOAT", "-1")
    assert client.ask("/healthz")[0] == 200

    spec, signatures = {"name": "clinics"}, get_model_metadata_pb2.SignatureDefMap()
    asked = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec=spec, metadata_field=["signature_def"]
    )
    assert client.stub.GetModelMetadata(asked).metadata["signature_def"].Unpack(signatures)
    assert set(signatures.signature_def["zero_shot"].inputs) == set(ROWS)
    asked = apis.get_model_status_pb2.GetModelStatusRequest(model_spec=spec)
    found = model_service_pb2_grpc.ModelServiceStub(client.channel).GetModelStatus(asked)
    assert [(entry.version, entry.state) for entry in found.model_version_status] == [(1, 30)]

    counter = 'requests_total{api="rest",status="OK"}'
    before = client.metric(counter)
    client.predict(instances=[ROW])
    assert client.metric(counter) == before + 1


def test_cells_unlike_the_training_rows_are_counted_by_input_and_kind(client):
    kinds = [("age_years", "out_of_range"), ("dose", "missing"), ("ward", "unknown")]
    names = [f'unusual_cells_total{{input="{name}",kind="{kind}"}}' for name, kind in kinds]
    names.append("unusual_cells_total")
    before = np.array([*map(client.metric, names)])
    ward = [" East", "north", "north"]
    client.predict(inputs={"age_years": [50, 600, 40], "dose": [None] * 3, "ward": ward})
    assert ([*map(client.metric, names)] - before).tolist() == [1, 3, 2, 6]


def test_grpc_refuses_an_infinite_input(client):
    with pytest.raises(grpc.RpcError, match="'dose' is infinite"):
        client.stub.Predict(request({**ROWS, "dose": np.float32([1, 2, np.inf, 3])}))


@pytest.mark.parametrize("name", ["serving_default", "zero_shot"])
def test_concurrent_clients_get_their_own_answers(client, loaded, name):
    def columns(at):
        return {
            "age_years": [20.0 + at] * (1 + at % 5),
            "dose": [2.0] * (1 + at % 5),
            "ward": [""] * (1 + at % 5),
        }

    calls = f'batch_rows_count{{signature="{name}"}}'
    before = client.metric(calls)
    with ThreadPoolExecutor(16) as pool:
        answers = list(
            pool.map(lambda at: client.predict(signature_name=name, inputs=columns(at)), range(64))
        )
    for at, answer in enumerate(answers):
        inputs = {key: tf.constant(cells) for key, cells in columns(at).items()}
        assert_answer(answer["outputs"], loaded.signatures[name](**inputs))
    assert name == "serving_default" or client.metric(calls) == before + 64


BAD = [
    (b'{"instances": [', 400, "not valid JSON"),
    (b"\xff\xfe\xfd", 400, "not valid JSON"),
    (b"[" * 100_000, 400, "not valid JSON"),
    (b"[]", 400, 'either "instances" or "inputs"'),
    ({"instances": [ROW], "inputs": COLUMNS}, 400, "not both"),
    ({"instances": []}, 400, "at least one row"),
    ({"inputs": {name: [] for name in ROW}}, 400, "has no rows"),
    ({"instances": [1, 2]}, 400, "Name the inputs"),
    ({"instances": [ROW, 2]}, 400, "Instance 1 must be an object"),
    ({"instances": [ROW, {"dose": 1}]}, 400, "Instance 1: The request lacks 'age_years', 'ward'"),
    ({"instances": [{**ROW, "wardd": ""}]}, 400, "Did you mean 'ward'"),
    ({"instances": [{**ROW, "dose": "2"}]}, 400, 'takes numbers or null, not "2"'),
    ({"instances": [{**ROW, "dose": True}]}, 400, "not true"),
    ({"instances": [{**ROW, "dose": 10**400}]}, 400, "too large"),
    ({"instances": [ROW, {**ROW, "dose": -np.inf}]}, 400, "'dose' is infinite"),
    ({"instances": [ROW, {**ROW, "dose": 1e300}]}, 400, "for float32, in row 1"),
    ({"instances": [{**ROW, "ward": True}]}, 400, "takes strings"),
    ({"instances": [{**ROW, "ward": "\ud800"}]}, 400, "takes strings"),
    ({"instances": [{**ROW, "ward": {"b64": "!"}}]}, 400, "takes strings"),
    ({"instances": [{**ROW, "dose": [1]}]}, 400, "the shape [rows], not [1, 1]"),
    ({"instances": [ROW, {**ROW, "dose": [1]}]}, 400, "nested unevenly"),
    ({"inputs": ROW}, 400, "the shape [rows], not []"),
    ({"inputs": {**COLUMNS, "dose": [1]}}, 400, "has 4 rows and 'dose' has 1"),
    ({"instances": [ROW], "signature_name": "zeroshot"}, 400, "Did you mean 'zero_shot'"),
    ({"instances": [ROW], "signature_name": 1}, 400, "must be a string"),
    ({"instances": [ROW] * 501}, 413, "--max_request_rows"),
    (b" " * 3_000_000, 413, "larger than 1 MB"),
]


@pytest.mark.parametrize(("body", "status", "reason"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_request_gets_its_reason(client, body, status, reason):
    found, answer = client.ask(PREDICT, body)
    assert (found, reason in answer["error"]) == (status, True), answer


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"experts": [[0, 3]]}, "experts must be from 0 to 2."),
        (
            {"model_id": ["earlier"]},
            "The route is another model's. Call route on this model first.",
        ),
        ({"experts": [[0, 2**31]]}, "The input 'experts' takes whole numbers"),
        ({"experts": [[0, None]]}, "The input 'experts' takes whole numbers"),
        ({"experts": [[0]]}, "The input 'experts' must have the shape [rows, 2]"),
    ],
)
def test_a_bad_route_gets_its_reason(client, change, reason):
    route = client.predict(signature_name="route", inputs=COLUMNS)["outputs"]
    body = {"signature_name": "with_experts", "inputs": COLUMNS | route | change}
    status, answer = client.ask(PREDICT, body)
    assert (status, answer["error"][: len(reason)]) == (400, reason)


def test_the_limit_holds_without_a_length_and_after_unpacking(client):
    assert client.ask(PREDICT, iter([b" " * 500_000] * 3))[0] == 413
    packed = {"Content-Encoding": "gzip"}
    assert client.ask(PREDICT, gzip.compress(b" " * 3_000_000), **packed)[0] == 413
    assert client.ask(PREDICT, b"not packed", **packed)[0] == 400
    assert (
        client.ask(PREDICT, gzip.compress(json.dumps({"inputs": COLUMNS}).encode()), **packed)[0]
        == 200
    )


@pytest.mark.parametrize("path", ["/v1/models/other:predict", f"{MODEL}/versions/2:predict", "/v2"])
def test_what_is_not_served_is_not_found(client, path):
    status, answer = client.ask(path, {"instances": [ROW]})
    assert (status, list(answer)) == (404, ["error"])


def test_grpc_refuses_with_a_code_and_a_reason(client):
    def refusal(asked):
        with pytest.raises(grpc.RpcError) as caught:
            client.stub.Predict(asked)
        return f"{caught.value.code().name}: {caught.value.details()}"

    assert refusal(request({**ROWS, "dose": np.zeros(4)})).endswith("the type float32.")
    assert refusal(request(output_filter=["labels"])).startswith("INVALID_ARGUMENT: Unknown output")
    assert refusal(request({**ROWS, "ward": [b"x" * 2**20] * 4})).startswith("RESOURCE_EXHAUSTED")
    asked = request()
    asked.inputs["dose"].tensor_content = b"short"
    assert "don't fit its shape" in refusal(asked)
    asked.inputs["ward"].tensor_shape.dim[0].size = 2**40
    assert refusal(asked).startswith("RESOURCE_EXHAUSTED")
    asked.model_spec.version.value = 7
    assert refusal(asked).startswith("NOT_FOUND")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*ROW, "b64"]), inner)
    ),
    max_leaves=6,
)


@given(value=VALUES, name=st.sampled_from(list(ROW)))
def test_no_json_makes_the_server_fail(client, value, name):
    for body in ({"inputs": value}, {"instances": value}, {"instances": [{**ROW, name: value}]}):
        assert client.ask(PREDICT, body)[0] in (200, 400)


def test_each_rows_key_comes_back_as_it_was_sent(client):
    keys = ["007", 2**70, None, "é"]
    rows = client.predict(instances=[{**ROW, "key": key} for key in keys])["predictions"]
    assert [row["key"] for row in rows] == keys
    assert client.predict(inputs={**COLUMNS, "key": keys})["outputs"]["key"] == keys
    response = client.stub.Predict(request({**ROWS, "key": np.int64([9, 8, 7, 6])}))
    assert tf.make_ndarray(response.outputs["key"]).tolist() == [9, 8, 7, 6]
    assert client.ask(PREDICT, {"inputs": {**COLUMNS, "key": keys[:3]}})[0] == 400
    with pytest.raises(grpc.RpcError, match="one value for each row"):
        client.stub.Predict(request({**ROWS, "key": np.int64([9])}))


def test_a_server_explains_as_the_command_does(client, routed_model, tmp_path):
    rows = [["Age (years)", "dose", "ward"], *zip(*COLUMNS.values(), strict=True)]
    file = files.write_csv(tmp_path / "in.csv", rows)
    out = pipelines.predict(routed_model, file, tmp_path / "o.csv", explain=True, explain_for="ill")
    route = client.predict(signature_name="route", inputs=COLUMNS)["outputs"]
    for name, inputs in (("zero_shot", COLUMNS), ("with_experts", COLUMNS | route)):
        body = {"signature_name": name, "inputs": inputs}
        _, answer = client.ask(f"{MODEL}:explain", {**body, "explain_for": "ill"})
        assert answer["outputs"] == client.predict(**body)["outputs"]
        for row, found in zip(files.read_csv(out), answer["explanations"], strict=True):
            headings = ["probability_ill", "baseline", *(f"contribution_{c}" for c in rows[0])]
            numbers = [found["value"], found["baseline"], *found["contributions"].values()]
            assert numbers == pytest.approx([float(row[name]) for name in headings], abs=1e-5)
            assert (found["explained"], [*found["contributions"]]) == (headings[0], [*COLUMNS])


@pytest.mark.parametrize(
    "body, status, reason",
    [
        ({"instances": [ROW] * 101}, 413, "--max_explain_rows"),
        ({"instances": [ROW], "explain_for": [4]}, 400, "Choose from: ill, well"),
        ({"instances": [ROW], "signature_name": "route"}, 400, "route can't be explained"),
    ],
)
def test_a_request_that_cannot_be_explained_is_told_why(client, body, status, reason):
    found, answer = client.ask(f"{MODEL}:explain", body)
    assert found == status and reason in answer["error"]
