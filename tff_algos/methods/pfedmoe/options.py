import dataclasses
from typing import Any, Literal

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class PfedmoeOptions(Options):
    gate_rate_share: float = option(0.01, "The gate's rate, as a share of the others'.", least=0)
    gate_width: int = option(32, "The gate's hidden units.", least=1, below=8193)
    gate_start: float = option(
        0.9, "Its first weight on the shared expert. The paper's is 0.5.", least=0.01, below=1
    )
    shared_weight: float | None = option(
        None, "A fixed weight on the shared expert, from 0 to 1, in place of the gate.", least=0
    )
    sharing: Literal["average", "none"] = option(
        "average", "none never averages: each client keeps its own copy of the shared extractor."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.shared_weight or 0) > 1:
            raise InputError(f"shared_weight must be from 0 to 1, not {self.shared_weight}.")

    def form_settings(self) -> dict[str, Any]:
        return {
            "gate_width": self.gate_width,
            "gate_start": self.gate_start,
            "shared_weight": self.shared_weight,
            "averaged": self.sharing == "average",
        }
