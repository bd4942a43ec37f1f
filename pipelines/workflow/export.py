"""`export`: a run's last checkpoint as a SavedModel. Needs neither TFF nor the dataset."""

import hashlib
import json
import logging
from os import PathLike
from pathlib import Path

from keras_models.encoders import Encoder
from keras_models.inference import build_predictor
from keras_models.network import size_in_bytes
from keras_models.options import InputError, choose
from pipelines.training.run import Run
from tfx_artifacts import arrays, exports
from tfx_artifacts.signatures import Servable

_log = logging.getLogger("fedweave")
_LISTED = ("column", "input", "type", "shape")


def export(
    run: str | PathLike[str], out: str | PathLike[str], *, prototype: str | None = None
) -> Path:
    """Writes the next version under `out`, and returns its folder.

    Of a run with prototypes it exports the one named, or else the largest.
    """
    found, version = Run(Path(run)), exports.next_version(Path(out))
    manifest, checkpoint = found.manifest, found.last_checkpoint()
    if checkpoint.round < (rounds := manifest["options"]["rounds"]):
        _log.warning("%s is unfinished. Exporting round %d of %d.", run, checkpoint.round, rounds)
    spec = manifest["predictor"]
    if spec["kind"] == "prototypes":
        predictors = {name: build_predictor(own) for name, own in spec["members"].items()}
        largest = max(predictors, key=lambda name: size_in_bytes(predictors[name].parameter_spec))
        prototype = choose("prototype", prototype or largest, predictors)
        predictor = predictors[prototype]
        own = predictor.parameter_spec
        parameters = found.parameters(checkpoint, own._replace(model={prototype: own.model}))
        parameters = parameters._replace(model=parameters.model[prototype])
    elif prototype:
        raise InputError(f"{run} has one model, and no prototypes. Leave out --prototype.")
    else:
        predictor = build_predictor(spec)
        parameters = found.parameters(checkpoint, predictor.parameter_spec)
    identity = json.dumps([arrays.sha256(parameters), manifest["predictor"], manifest["classes"]])
    model_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
    encoder = Encoder(manifest["features"])
    description = {
        "model_id": model_id,
        "method": manifest["options"]["method"],
        "adapt": manifest["options"]["adapt"],
        "prototype": prototype,
        "rounds": checkpoint.round,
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
