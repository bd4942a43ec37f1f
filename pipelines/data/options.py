import dataclasses
import math
from typing import Literal

from keras_models.options import InputError, Options, option

Decimal = Literal["point", "comma"]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How labels are spread over generated clients."""

    kind: str
    parameter: float = 0

    @classmethod
    def parse(cls, text: str) -> "Scheme":
        kind, colon, parameter = text.strip().lower().partition(":")
        try:
            if kind == "iid" and not colon:
                return cls(kind)
            if kind == "labels" and int(parameter) >= 1:
                return cls(kind, int(parameter))
            if kind == "dirichlet" and 0 < float(parameter) < math.inf:
                return cls(kind, float(parameter))
        except ValueError:
            pass
        raise InputError(
            f"Unknown scheme {text!r}. Use iid, labels:N with N labels a client (labels:4), or "
            "dirichlet:A with A above 0 (dirichlet:0.3)."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartitionOptions(Options):
    label: str | None = option(None, "The column to predict. By default label, target, class or y.")
    client_column: str | None = option(None, "The column that names each row's client.")
    scheme: str | None = option(
        None, "labels:N, dirichlet:A or iid, to generate clients. By default dirichlet:0.5."
    )
    clients: int | None = option(None, "Clients that train, anchors included.", least=1)
    anchors: int | None = option(None, "Training clients to tie to an expert each.", least=0)
    domains: int | None = option(
        None, "Ways that clients see images: four quarter turns, then inverted.", least=1, below=9
    )
    unseen_clients: int | None = option(None, "Clients held out for the final figure.", least=0)
    unseen_ids: tuple[str, ...] = option((), "Those clients by name, with commas between.")
    validation_clients: int | None = option(None, "Clients held out to choose settings.", least=0)
    data_shares: str | None = option(
        None, "Tiers of generated clients with unequal data, such as 1:3:6."
    )
    client_shares: str | None = option(
        None, "The clients in those tiers, such as 25:5:1. By default alike."
    )
    test_share: float = option(0.2, "Of each training client's rows.", least=0.01, below=1)
    server_data: str | None = option(None, "A second file, with the server's own rows.")
    server_share: float | None = option(
        None, "Of the rows, for the server. By default 0.1, up to 5,000 rows.", least=0, below=1
    )
    drop: tuple[str, ...] = option((), "Columns to leave out, with commas between.")
    categorical: tuple[str, ...] = option((), "Columns to read as categories, not numbers.")
    decimal: Decimal | None = option(None, "The decimal mark, if the file leaves it open.")
    seed: int = option(0, "Decides every random choice.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        Scheme.parse(self.scheme or "iid")
        for first, second in _EXCLUSIVE:
            if getattr(self, first) not in (None, ()) and getattr(self, second) not in (None, ()):
                raise InputError(f"--{first} and --{second} don't go together. Pass only one.")
        if len(ratios(self.client_shares)) not in (0, len(ratios(self.data_shares))):
            raise InputError("--client_shares needs --data_shares, with as many parts.")
        if self.unseen_ids and not self.client_column:
            raise InputError("--unseen_ids names clients of a column. Pass --client_column too.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictOptions(Options):
    client_column: str | None = option(None, "Names each row's client. Without it the file is one.")
    each_row: bool = option(False, "Treat the rows as strangers, as serving_default does.")
    decimal: Decimal | None = option(None, "The decimal mark, if the file leaves it open.")


def ratios(text: str | None) -> list[float]:
    try:
        parts = [float(part) for part in text.replace(",", ":").split(":")] if text else []
    except ValueError:
        parts = [0]
    if not all(0 < part < math.inf for part in parts):
        raise InputError(f"Can't read the shares {text!r}. Give numbers above 0, such as 1:3:6.")
    return parts


_EXCLUSIVE = [
    ("client_column", "data_shares"),
    ("client_column", "scheme"),
    ("client_column", "clients"),
    ("unseen_clients", "unseen_ids"),
    ("server_data", "server_share"),
]
