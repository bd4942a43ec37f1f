"""Answers TF Serving's REST API, and requests for explanations, health and metrics.

Its JSON comes by row (`instances`) or by column (`inputs`).
"""

import asyncio
import base64
import contextlib
import functools
import itertools
import json
import math
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf import json_format
from prometheus_client.aiohttp import make_aiohttp_handler

from tfx_artifacts.server import explaining
from tfx_artifacts.server.service import Service
from tfx_artifacts.server.signature import KEY, Arrays, Input, RequestError, Signature
from tfx_artifacts.server.versions import LoadedModel

_MODEL = "/v1/models/{name:[^/:]+}"
_VERSION = _MODEL + "/versions/{version:[0-9]{1,18}}"
_SMALL_BYTES = 1 << 16
_UPLOAD_SECONDS = 60
T = TypeVar("T")
_NULL = type(None)


class Rest:
    def __init__(self, service: Service) -> None:
        self._service = service
        # Parsed JSON takes many times the memory of its text, so large bodies are parsed in turn.
        self._parser = ThreadPoolExecutor(1)

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._errors_as_json])
        metrics = make_aiohttp_handler(self._service.metrics.registry)
        routes = [
            web.get("/healthz", self._health),
            web.get("/monitoring/prometheus/metrics", metrics),
        ]
        for model in (_MODEL, _VERSION):
            routes += [
                web.get(model, self._status),
                web.get(f"{model}/metadata", self._metadata),
                web.post(f"{model}:predict", self._predict),
                web.post(f"{model}:explain", self._explain),
                web.post(model + ":{verb:classify|regress}", self._not_predict),
            ]
        application.add_routes(routes)
        return application

    async def _predict(self, request: web.Request) -> web.Response:
        with self._service.answering("rest"):
            model = self._service.model(*_model_spec(request))
            async with self._body(request) as body:
                check_rows = self._service.check_rows
                parsed = await self._convert(len(body), decode, body, model, check_rows)
                outputs = await self._service.predict(parsed.signature, parsed.inputs)
                size = sum(array.nbytes for array in outputs.values())
                text = await self._convert(size, encode, outputs, parsed)
        return web.json_response(text=text)

    async def _explain(self, request: web.Request) -> web.Response:
        with self._service.answering("rest"):
            model = self._service.model(*_model_spec(request))
            async with self._body(request) as body:
                check_rows = functools.partial(explaining.check_rows, self._service)
                parsed = await self._convert(len(body), decode, body, model, check_rows)
                outputs, explanations = await explaining.explain(
                    self._service, model, parsed.signature, parsed.inputs, parsed.explain_for
                )
                text = await self._service.long_lane.run(encode, outputs, parsed, explanations)
        return web.json_response(text=text)

    async def _not_predict(self, _: web.Request) -> web.Response:
        raise RequestError("An export has only predict signatures. Use :predict.")

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(_as_json(self._service.status(*_model_spec(request))))

    async def _metadata(self, request: web.Request) -> web.Response:
        answer = _as_json(self._service.metadata(*_model_spec(request)))
        del answer["metadata"]["signature_def"]["@type"]  # as TF Serving leaves it out
        return web.json_response(answer)

    async def _health(self, _: web.Request) -> web.Response:
        self._service.check_health()
        return web.json_response({"status": "ok"})

    @contextlib.asynccontextmanager
    async def _body(self, request: web.Request) -> AsyncIterator[bytearray]:
        self._service.check_bytes(request.content_length or 0)
        body = bytearray()
        with contextlib.ExitStack() as held:
            try:
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    async for chunk in request.content.iter_any():
                        self._service.check_bytes(len(body) + len(chunk))
                        held.enter_context(self._service.holding(len(chunk)))
                        body += chunk
            except TimeoutError:
                raise RequestError(
                    f"The body took over {_UPLOAD_SECONDS} s to arrive.", 408
                ) from None
            except (web.RequestPayloadError, ConnectionError):
                raise RequestError("The body is cut short, or wrongly encoded.") from None
            yield body

    async def _convert(self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function`, in the parser's thread if its data is large."""
        if size <= _SMALL_BYTES:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._parser, function, *arguments)

    @web.middleware
    async def _errors_as_json(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            response = await handler(request)
        except RequestError as error:
            response = web.json_response({"error": str(error)}, status=error.status)
            traceback.clear_frames(error.__traceback__)  # they hold the request, in a cycle
        except web.HTTPClientError as error:
            model = f"/v1/models/{self._service.options.model_name}"
            reason = f"{error.reason}. Try GET {model}[/metadata] or POST {model}:predict."
            response = web.json_response({"error": reason}, status=error.status)
        if self._service.stopping:
            response.force_close()
        return response


def _model_spec(request: web.Request) -> tuple[str, int | None]:
    version = request.match_info.get("version")
    return request.match_info["name"], int(version) if version else None


def _as_json(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


class Request(NamedTuple):
    signature: Signature
    inputs: Arrays
    by_row: bool
    keys: list[str | float | None] | None  # as they were sent
    explain_for: Any  # likewise. Only `:explain` reads it


def decode(
    body: bytes | bytearray, model: LoadedModel, check_rows: Callable[[int], None]
) -> Request:
    """Parses a request. `check_rows` may refuse a number of rows before they are built."""
    if len(body) > _SMALL_BYTES:  # at most one comma follows a value, which bounds the rows
        check_rows(_commas_outside_strings(body) // model.values_per_row - 1)
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise RequestError('Send a JSON object with either "instances" or "inputs", not both.')
    name = request.get("signature_name", "")
    if not isinstance(name, str):
        raise RequestError('"signature_name" must be a string.')
    signature, by_row = model.signature(name), "instances" in request
    columns = _columns(request["instances"], signature) if by_row else request["inputs"]
    if not _is_named(columns):
        required = [name for name in signature.inputs if name not in signature.optional]
        if len(required) > 1:
            raise RequestError(f"Name the inputs, in an object: {', '.join(signature.inputs)}.")
        columns = dict.fromkeys(required, columns)
    signature.check_names(columns)
    check_rows(max(len(rows) if isinstance(rows, list) else 0 for rows in columns.values()))
    inputs = {n: _array(columns[n], spec) for n, spec in signature.inputs.items() if n in columns}
    if not signature.has_key(columns):
        return Request(signature, inputs, by_row, None, request.get("explain_for"))
    keys = columns[KEY]
    if not isinstance(keys, list) or any(isinstance(key, list | dict) for key in keys):
        raise RequestError(f"{KEY!r} takes a string or a number for each row.")
    signature.check_keys([len(keys)], inputs)
    return Request(signature, inputs, by_row, keys, request.get("explain_for"))


def encode(outputs: Arrays, request: Request, explanations: list[Any] | None = None) -> str:
    """Writes a response. As in TF Serving, a single output is not named."""
    columns = {
        name: [cell.decode() for cell in array] if array.dtype == object else array.tolist()
        for name, array in outputs.items()
    }
    if request.keys is not None:
        columns[KEY] = request.keys
    answer: Any = columns
    if len(columns) == 1:
        (answer,) = columns.values()
    elif request.by_row:
        rows = zip(*columns.values(), strict=True)
        answer = [dict(zip(columns, row, strict=True)) for row in rows]
    beside = {"explanations": explanations} if explanations else {}
    return json.dumps({"predictions" if request.by_row else "outputs": answer, **beside})


def _commas_outside_strings(body: bytes | bytearray) -> int:
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = np.logical_xor.accumulate(text == ord('"'))
    return int(np.count_nonzero((text == ord(",")) > in_string))


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_binary(value)


def _is_binary(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def _columns(instances: Any, signature: Signature) -> Any:
    if not isinstance(instances, list) or not instances:
        raise RequestError('"instances" must be a list of at least one row.')
    if not _is_named(instances[0]):
        return instances
    for number, row in enumerate(instances):
        if not isinstance(row, dict):
            raise RequestError(f"Instance {number} must be an object, as the first is.")
        if not number or row.keys() != instances[0].keys():
            try:
                signature.check_names(row)
            except RequestError as error:
                raise RequestError(f"Instance {number}: {error}") from None
    names = dict.fromkeys(name for row in instances for name in row)
    return {name: [row.get(name) for row in instances] for name in names}


def _array(rows: Any, spec: Input) -> np.ndarray:
    """Converts nested lists level by level. NumPy alone would take true or "1" for a number."""
    shape: list[int] = []
    cells, types = [rows], {type(rows)}
    while types == {list} and len(shape) <= len(spec.row_shape) + 1:
        lengths = set(map(len, cells))
        if len(lengths) > 1:
            raise spec.wrong_shape("but its lists differ in length")
        shape.append(lengths.pop())
        cells = list(itertools.chain.from_iterable(cells))
        types = set(map(type, cells))
    if list in types:
        raise spec.wrong_shape("but its lists are nested unevenly or too deep")
    spec.check_shape(shape if shape != [0] else [0, *spec.row_shape])
    if spec.dtype == tf.string:
        return np.array([_bytes(cell, spec) for cell in cells], object).reshape(shape)
    return _numbers(cells, types, spec).reshape(shape)


def _numbers(cells: list[Any], types: set[type], spec: Input) -> np.ndarray:
    dtype, floating = spec.dtype, spec.dtype.is_floating
    allowed = {int, float, _NULL} if floating else {int}
    wanted = "numbers or null" if floating else f"whole numbers from {dtype.min} to {dtype.max}"
    if not types <= allowed:
        raise _wrong_cell(spec, wanted, next(cell for cell in cells if type(cell) not in allowed))
    try:
        wide = np.array(cells, np.float64 if floating else np.int64)  # None becomes NaN
    except OverflowError:
        raise RequestError(f"The input {spec.name!r} has a number that is too large.") from None
    with np.errstate(over="ignore"):
        array = wide.astype(dtype.as_numpy_dtype)
    if not floating and (outside := array != wide).any():
        raise _wrong_cell(spec, wanted, cells[outside.argmax()])
    return array


def _bytes(cell: Any, spec: Input) -> bytes:
    try:
        if cell is None or isinstance(cell, str):
            return (cell or "").encode()
        if _is_binary(cell):
            return base64.b64decode(cell["b64"], validate=True)
        if type(cell) in (int, float) and math.isfinite(
            cell
        ):  # a category that is a code, such as 4
            return str(cell).removesuffix(".0").encode()
    except (ValueError, OverflowError):
        pass
    raise _wrong_cell(spec, 'strings, numbers, {"b64": base64} or null', cell)


def _wrong_cell(spec: Input, wanted: str, cell: Any) -> RequestError:
    shown = "such an object" if isinstance(cell, dict) else json.dumps(cell)[:60]
    return RequestError(f"The input {spec.name!r} takes {wanted}, not {shown}.")
