"""`export`: a run's last checkpoint as a SavedModel. Needs neither TFF nor the dataset."""

import hashlib
import json
from os import PathLike
from pathlib import Path

from keras_models.encoders import Encoder
from pipelines.training.run import Run
from pipelines.training.trained import TrainedModel, trained_model
from tfx_artifacts import arrays, exports
from tfx_artifacts.signatures import Servable

_LISTED = ("column", "input", "type", "shape")


def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *,
    prototype: str | None = None,
    client: str | None = None,
) -> Path:
    """Writes the next version under `out`, and returns its folder.

    Of a run with prototypes it exports the one named, or else the largest. Where each client has
    a model of its own, `client` says whose.
    """
    found, version = Run(Path(run)), exports.next_version(Path(out))
    return write_export(trained_model(found, prototype=prototype, client=client), version)


def write_export(model: TrainedModel, version: Path) -> Path:
    manifest, predictor, parameters = model.run.manifest, model.predictor, model.parameters
    identity = json.dumps([arrays.sha256(parameters), manifest["predictor"], manifest["classes"]])
    model_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
    encoder = Encoder(manifest["features"])
    description = {
        "model_id": model_id,
        "method": manifest["options"]["method"],
        "adapt": manifest["options"]["adapt"],
        "prototype": model.prototype,
        "client": model.client,
        "rounds": model.round,
        "weights_sha256": arrays.sha256(parameters.model),
        "label": manifest["label"],
        "decimal_commas": manifest["decimal_commas"],
        "classes": manifest["classes"],
        "features": [
            {key: one[key] for key in _LISTED if key in one} for one in manifest["features"]
        ],
    }
    exports.write(
        Servable(encoder, predictor, parameters, manifest["classes"], model_id),
        version,
        description,
    )
    return version
