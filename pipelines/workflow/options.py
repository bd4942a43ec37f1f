import dataclasses

from keras_models.options import Options, option
from pipelines.data.options import Decimal


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictOptions(Options):
    client_column: str | None = option(None, "Names each row's client. Without it the file is one.")
    each_row: bool = option(False, "Treat the rows as strangers, as serving_default does.")
    decimal: Decimal | None = option(None, "The decimal mark, if the file leaves it open.")
