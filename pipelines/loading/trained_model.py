"""One model of a run: its only one, a prototype's, or a client's own. Needs no TFF."""

import dataclasses
import logging
from typing import Any

import numpy as np
import tree

from keras_models.base.errors import InputError, check_choice
from keras_models.core.structures import size_in_bytes
from keras_models.personalized.parts import PersonalModels, client_state
from keras_models.predictors.adapted import Adapted, trained_spec, with_adaptation
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.gated import with_own_gate
from keras_models.predictors.registry import build_predictor
from pipelines.clients.state import load_state
from pipelines.runs.adaptations import load_adaptation
from pipelines.runs.checkpoint import Checkpoint
from pipelines.runs.run import Run

_log = logging.getLogger("fedweave")


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    run: Run
    round: int
    spec: dict[str, Any]  # the predictor's
    predictor: Predictor
    parameters: Parameters
    prototype: str | None = None
    client: str | None = None
    adaptation: dict[str, Any] | None = None  # what `--adapt` chose for these weights


class PersonalRun:
    """A run whose clients have models of their own, at one checkpoint."""

    def __init__(self, run: Run, checkpoint: Checkpoint, models: Any = None) -> None:
        self._run, self._round = run, checkpoint.round
        self.models: PersonalModels = models or build_predictor(run.manifest["predictor"])
        like = Parameters(self.models.server_spec, {"starts": self.models.starts})
        self.server_model, self._fixed = run.parameters(checkpoint, like)

    def new_state(self, architecture: int) -> dict[str, Any]:
        return client_state(architecture, self._fixed["starts"][architecture])

    def model(self, client: str, architecture: int, state: Any) -> TrainedModel:
        weights = (state or self.new_state(architecture))["weights"]
        parts = self.models.parts(architecture, self.server_model, weights)
        spec = self._run.manifest["predictor"]
        own = {**spec, "architectures": [spec["architectures"][architecture]], "clients": {}}
        predictor, parameters = self.models.members[architecture], Parameters(parts, {})
        return TrainedModel(self._run, self._round, own, predictor, parameters, client=client)


def trained_model(
    run: Run, *, prototype: str | None = None, client: str | None = None, best: bool = False
) -> TrainedModel:
    """At the kept checkpoint, or the `best`. Of prototypes, the one named, or else the largest."""
    checkpoint = run.best_checkpoint() if best else run.kept_checkpoint()
    spec = run.manifest["predictor"]
    models = build_predictor(spec)
    if prototype and not isinstance(models, dict):
        raise InputError(f"{run.path} has no prototypes. Leave out --prototype.")
    if client is not None and not isinstance(models, PersonalModels) and "gates" not in spec:
        raise InputError(f"The clients of {run.path} share their models. Leave out --client.")
    if not best and not run.is_finished(run.last_checkpoint().history):
        rounds = run.manifest["options"]["rounds"]
        _log.warning("%s is unfinished. Using round %d of %d.", run.path, checkpoint.round, rounds)
    if isinstance(models, PersonalModels):
        client = _known_client(run, client)
        number, architecture = spec["clients"][client]
        states = checkpoint.client_states
        entry = states.entries.get(number)  # exporting its model is that client's own work
        state = entry and load_state(states.folder, entry)
        if state is None:
            _log.warning("%r has not trained yet. Its private parts are as they started.", client)
        return PersonalRun(run, checkpoint, models).model(client, architecture, state)
    if isinstance(models, Predictor):
        parameters = run.parameters(checkpoint, trained_spec(models))
        model = _adapted(TrainedModel(run, checkpoint.round, spec, models, parameters))
        return model if client is None else _with_gate_of(client, model, checkpoint)
    largest = max(models, key=lambda name: size_in_bytes(trained_spec(models[name])))
    prototype = check_choice("prototype", prototype or largest, models)
    own = trained_spec(models[prototype])
    parameters = run.parameters(checkpoint, own._replace(model={prototype: own.model}))
    parameters = parameters._replace(model=parameters.model[prototype])
    spec = spec["members"][prototype]
    own_model = TrainedModel(run, checkpoint.round, spec, models[prototype], parameters, prototype)
    return _adapted(own_model)


def _with_gate_of(client: str, model: TrainedModel, checkpoint: Checkpoint) -> TrainedModel:
    states = checkpoint.client_states
    entries = {entry.id: entry for entry in states.entries.values()}
    gate = load_state(states.folder, entries[check_choice("trained client", client, entries)])
    own = tree.map_structure(np.asarray, with_own_gate(model.parameters, gate).model)
    return dataclasses.replace(
        model, parameters=model.parameters._replace(model=own), client=client
    )


def _adapted(model: TrainedModel) -> TrainedModel:
    """Adds the adaptation that was fitted to these weights, if the model takes one."""
    if not isinstance(model.predictor, Adapted):
        return model
    fitted = load_adaptation(model.run.path, model.parameters.model, model.predictor.none)
    if not fitted:
        _log.warning(
            "--adapt has not been fitted to round %d of %s, so this model adapts to nothing. Run "
            "`fedweave evaluate` first. In a private run, that fits only the last round.",
            model.round,
            model.run.path,
        )
    adaptation, report = fitted or (model.predictor.none, None)
    parameters = with_adaptation(model.parameters, adaptation)
    return dataclasses.replace(model, parameters=parameters, adaptation=report)


def _known_client(run: Run, client: str | None) -> str:
    clients = run.manifest["predictor"]["clients"]
    if client is None and len(clients) == 1:
        return str(next(iter(clients)))
    if client is None:
        raise InputError(
            f"Each client of {run.path} has a model of its own. Say whose with --client, such as "
            f"--client {next(iter(clients))!r}. A new client gets one from `fedweave join`."
        )
    return check_choice("training client", client, clients)
