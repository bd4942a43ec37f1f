"""`export`: a run's last checkpoint as a SavedModel. Needs neither TFF nor the dataset."""

import hashlib
import json
import logging
from os import PathLike
from pathlib import Path

from keras_models.encoders import Encoder
from keras_models.inference import build_predictor
from pipelines.training.run import Run
from tfx_artifacts import arrays, exports
from tfx_artifacts.signatures import Servable

_log = logging.getLogger("fedweave")
_LISTED = ("column", "input", "type", "shape")


def export(run: str | PathLike[str], out: str | PathLike[str]) -> Path:
    """Writes the next version under `out`, and returns its folder."""
    found, version = Run(Path(run)), exports.next_version(Path(out))
    manifest, checkpoint = found.manifest, found.last_checkpoint()
    if checkpoint.round < (rounds := manifest["options"]["rounds"]):
        _log.warning("%s is unfinished. Exporting round %d of %d.", run, checkpoint.round, rounds)
    predictor = build_predictor(manifest["predictor"])
    parameters = found.parameters(checkpoint, predictor.parameter_spec)
    identity = json.dumps([arrays.sha256(parameters), manifest["predictor"], manifest["classes"]])
    model_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
    encoder = Encoder(manifest["features"])
    description = {
        "model_id": model_id,
        "method": manifest["options"]["method"],
        "adapt": manifest["options"]["adapt"],
        "rounds": checkpoint.round,
        "weights_sha256": arrays.sha256(parameters.model),
        "label": manifest["label"],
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
