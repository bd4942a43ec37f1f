"""The options of `serve`."""

import dataclasses
import re

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    model_name: str = option("default", "The NAME in /v1/models/NAME.")
    host: str = option(
        "127.0.0.1", "The address to listen on. Use 0.0.0.0 to accept other machines."
    )
    rest_api_port: int = option(8501, "The REST port. 0 picks a free one.", least=0, below=65536)
    port: int = option(8500, "The gRPC port. 0 picks a free one.", least=0, below=65536)
    file_system_poll_wait_seconds: float = option(
        1.0, "Seconds between checks for a new version.", least=0.01
    )
    max_batch_size: int = option(256, "The most rows that one batch may hold.", least=1)
    max_request_megabytes: int = option(32, "Refuse larger requests.", least=1, below=2048)
    max_request_rows: int = option(100_000, "Refuse requests with more rows.", least=1)
    max_request_tokens: int = option(
        32_768, "Refuse requests to generate whose rows ask for more tokens in all.", least=1
    )
    max_explain_rows: int = option(100, "Refuse requests to explain more rows.", least=1)
    idle_timeout_seconds: float = option(65.0, "Close a connection idle for this long.", least=0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"\w[\w.-]*", self.model_name, re.ASCII):
            raise InputError(
                f"model_name may hold only letters, digits and _.-, not {self.model_name!r}."
            )
        if not self.host.strip():
            raise InputError("host is empty. Give an address, such as 127.0.0.1 or 0.0.0.0.")

    @property
    def max_request_bytes(self) -> int:
        return self.max_request_megabytes << 20
