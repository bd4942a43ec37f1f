"""Answers TF Serving's gRPC `PredictionService` and `ModelService`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import model_service_pb2_grpc, predict_pb2, prediction_service_pb2_grpc

from tfx_artifacts.server.service import GRPC_CODES, Service
from tfx_artifacts.server.signature import KEY, Input, RequestError, require_known

# TF Serving answers in these fields, not in `tensor_content`, and its clients read them.
_FIELDS = {
    tf.float32: "float_val",
    tf.int32: "int_val",
    tf.int64: "int64_val",
    tf.string: "string_val",
}


def grpc_server(service: Service) -> grpc.aio.Server:
    idle_milliseconds = min(round(1000 * service.options.idle_timeout_seconds), 2**31 - 1)
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", service.options.max_request_bytes),
            ("grpc.max_connection_idle_ms", idle_milliseconds),
            ("grpc.server_handshake_timeout_ms", idle_milliseconds),
            ("grpc.so_reuseport", 0),  # or two servers would silently share a port
        ]
    )
    servicer = _Servicer(service)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(servicer, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(servicer, server)
    return server


class _Servicer:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Predict(self, request: Any, context: Any) -> Any:
        with _refusing(context), self._service.answering("grpc"):
            return await self._predict(request)

    async def GetModelMetadata(self, request: Any, context: Any) -> Any:
        with _refusing(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise RequestError("metadata_field must be signature_def.")
            return self._service.metadata(*_model_spec(request.model_spec))

    async def GetModelStatus(self, request: Any, context: Any) -> Any:
        with _refusing(context):
            return self._service.status(*_model_spec(request.model_spec))

    async def _unimplemented(self, _: Any, context: Any) -> None:
        served = "This server has Predict, GetModelMetadata and GetModelStatus."
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, served)

    Classify = Regress = MultiInference = HandleReloadConfigRequest = _unimplemented

    async def _predict(self, request: Any) -> Any:
        model = self._service.model(*_model_spec(request.model_spec))
        signature = model.signature(request.model_spec.signature_name)
        signature.check_names(request.inputs)
        has_key = signature.has_key(request.inputs)
        known = [*signature.outputs, *[KEY] * has_key]
        wanted = [require_known("output", name, known) for name in request.output_filter]
        if len(set(wanted)) < len(wanted):
            raise RequestError("output_filter names an output twice.")
        # A short message may declare a huge tensor, since its last value repeats.
        tensors = {
            name: request.inputs[name] for name in signature.inputs if name in request.inputs
        }
        size = sum(self._size(tensor, signature.inputs[name]) for name, tensor in tensors.items())
        self._service.check_bytes(size)
        with self._service.holding(size):
            inputs = {name: _array(name, tensor) for name, tensor in tensors.items()}
            if has_key:
                signature.check_keys(_shape(request.inputs[KEY]), inputs)
            outputs = await self._service.predict(signature, inputs)
        response = predict_pb2.PredictResponse()
        response.model_spec.name = request.model_spec.name
        response.model_spec.signature_name = signature.name
        response.model_spec.version.value = model.version
        for name in wanted or known:
            if name in outputs:
                _fill(response.outputs[name], outputs[name])
            else:
                response.outputs[KEY].CopyFrom(request.inputs[KEY])
        return response

    def _size(self, tensor: Any, spec: Input) -> int:
        """Checks a tensor's type and shape, and returns the bytes that it will take as an array."""
        if tensor.dtype != spec.dtype.as_datatype_enum:
            raise RequestError(f"The input {spec.name!r} must have the type {spec.dtype.name}.")
        shape = _shape(tensor)
        spec.check_shape(shape)
        self._service.check_rows(shape[0])
        if spec.dtype != tf.string:
            return math.prod(shape) * spec.dtype.size
        lengths = [len(cell) for cell in tensor.string_val] or [0]
        return sum(lengths) + max(math.prod(shape) - len(lengths), 0) * lengths[-1]


@contextlib.contextmanager
def _refusing(context: Any) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        context.set_code(GRPC_CODES[error.status])
        context.set_details(str(error))


def _model_spec(spec: Any) -> tuple[str, int | None]:
    if spec.version_label:
        raise RequestError(
            "This server has no version labels. Ask for a number, or for no version.", 404
        )
    return spec.name, spec.version.value if spec.HasField("version") else None


def _shape(tensor: TensorProto) -> list[int]:
    return [dimension.size for dimension in tensor.tensor_shape.dim]


def _array(name: str, tensor: Any) -> np.ndarray:
    if tensor.dtype == tf.uint8 and not all(0 <= cell <= 255 for cell in tensor.int_val):
        raise RequestError(f"The input {name!r} takes whole numbers from 0 to 255.")
    try:
        return tf.make_ndarray(tensor)
    except ValueError:
        raise RequestError(f"The values of the input {name!r} don't fit its shape.") from None


def _fill(tensor: Any, array: np.ndarray) -> None:
    dtype = tf.as_dtype(array.dtype)
    tensor.dtype = dtype.as_datatype_enum
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    getattr(tensor, _FIELDS[dtype]).extend(array.ravel().tolist())
