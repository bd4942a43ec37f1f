"""Answers TF Serving's REST API, and requests for health and metrics."""

import asyncio
import contextlib
import functools
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf import json_format
from prometheus_client.aiohttp import make_aiohttp_handler

from tfx_artifacts.server import json_tensors
from tfx_artifacts.server.service import Service
from tfx_artifacts.server.signature import RequestError

_MODEL = "/v1/models/{name:[^/:]+}"
_VERSION = _MODEL + "/versions/{version:[0-9]{1,18}}"
_SMALL_BYTES = 1 << 16
_UPLOAD_SECONDS = 60
T = TypeVar("T")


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
                web.post(model + ":{verb:classify|regress}", self._not_predict),
            ]
        application.add_routes(routes)
        return application

    async def _predict(self, request: web.Request) -> web.Response:
        with self._service.answering("rest"):
            model = self._service.model(*_model_spec(request))
            async with self._body(request) as body:
                decode = functools.partial(json_tensors.decode, check_rows=self._service.check_rows)
                parsed = await self._convert(len(body), decode, body, model)
                outputs = await self._service.predict(parsed.signature, parsed.inputs)
                size = sum(array.nbytes for array in outputs.values())
                text = await self._convert(size, json_tensors.encode, outputs, parsed)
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
        if self._service.stopping:
            raise RequestError("The server is stopping.", 503)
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
