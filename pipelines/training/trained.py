"""One model of a run: its only one, a prototype's, or a client's own. Needs no TFF."""

import dataclasses
import logging

from keras_models.inference import Parameters, Predictor, build_predictor
from keras_models.network import size_in_bytes
from keras_models.options import InputError, choose
from pipelines.training.run import Run

_log = logging.getLogger("fedweave")


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    run: Run
    round: int
    predictor: Predictor
    parameters: Parameters
    prototype: str | None = None
    client: str | None = None


def trained_model(
    run: Run, *, prototype: str | None = None, client: str | None = None
) -> TrainedModel:
    """At the last checkpoint. Of prototypes, the one named, or else the largest."""
    checkpoint, spec = run.last_checkpoint(), run.manifest["predictor"]
    if prototype and spec["kind"] != "prototypes":
        raise InputError(f"{run.path} has no prototypes. Leave out --prototype.")
    if client is not None and spec["kind"] != "personal":
        raise InputError(f"The clients of {run.path} share their models. Leave out --client.")
    if checkpoint.round < (rounds := run.manifest["options"]["rounds"]):
        _log.warning("%s is unfinished. Using round %d of %d.", run.path, checkpoint.round, rounds)
    if spec["kind"] != "prototypes":
        predictor = build_predictor(spec)
        parameters = run.parameters(checkpoint, predictor.parameter_spec)
        return TrainedModel(run, checkpoint.round, predictor, parameters)
    predictors = {name: build_predictor(own) for name, own in spec["members"].items()}
    largest = max(predictors, key=lambda name: size_in_bytes(predictors[name].parameter_spec))
    prototype = choose("prototype", prototype or largest, predictors)
    own = predictors[prototype].parameter_spec
    parameters = run.parameters(checkpoint, own._replace(model={prototype: own.model}))
    parameters = parameters._replace(model=parameters.model[prototype])
    return TrainedModel(run, checkpoint.round, predictors[prototype], parameters, prototype)
