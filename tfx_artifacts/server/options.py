import dataclasses
import re

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    model_name: str = option("default", "The NAME in /v1/models/NAME.")
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets the network in.")
    rest_api_port: int = option(8501, "For REST. 0 takes any free port.", least=0, below=65536)
    port: int = option(8500, "For gRPC. 0 takes any free port.", least=0, below=65536)
    file_system_poll_wait_seconds: float = option(1.0, "Between looks for a version.", least=0.01)
    max_batch_size: int = option(256, "Rows of serving_default to run together.", least=1)
    max_request_megabytes: int = option(32, "A larger request is refused.", least=1, below=2048)
    max_request_rows: int = option(100_000, "So is one with more rows.", least=1)
    idle_timeout_seconds: float = option(65.0, "An idle connection is then closed.", least=0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"\w[\w.-]*", self.model_name, re.ASCII):
            raise InputError(
                f"model_name may hold letters, digits and _.-, unlike {self.model_name!r}."
            )
        if not self.host.strip():
            raise InputError("host is empty. Give an address, such as 127.0.0.1 or 0.0.0.0.")

    @property
    def max_request_bytes(self) -> int:
        return self.max_request_megabytes << 20
