"""Why a request is refused, in the terms of both protocols."""

from grpc import StatusCode

_LONGEST = 1000  # a reason may quote the request, and gRPC sends it in a header


class RequestError(Exception):
    """A mistake in the request itself."""

    http, grpc = 400, StatusCode.INVALID_ARGUMENT

    def __init__(self, reason: str) -> None:
        super().__init__(reason if len(reason) <= _LONGEST else reason[:_LONGEST] + "…")


class NotFound(RequestError):
    http, grpc = 404, StatusCode.NOT_FOUND


class TooSlow(RequestError):
    http, grpc = 408, StatusCode.DEADLINE_EXCEEDED


class TooLarge(RequestError):
    http, grpc = 413, StatusCode.RESOURCE_EXHAUSTED


class Failed(RequestError):
    http, grpc = 500, StatusCode.INTERNAL


class Unavailable(RequestError):
    http, grpc = 503, StatusCode.UNAVAILABLE
