"""Loads one model of a run: its only one, a prototype's, or a client's own. It needs no TFF."""

import dataclasses
import logging
from typing import Any

from keras_models.base.errors import InputError, check_choice
from keras_models.core.structures import size_in_bytes
from keras_models.predictor_registry import build_predictor
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, Predictor, with_fixed
from pipelines.runs.checkpoint import Checkpoint, load_state
from pipelines.runs.run import Run, load_adaptation

_log = logging.getLogger("fedweave")


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """A predictor with the weights that it had after one round of a run."""

    run: Run
    round: int
    spec: dict[str, Any]  # the predictor's
    predictor: Predictor
    parameters: Parameters
    prototype: str | None = None
    client: str | None = None
    adaptation: dict[str, Any] | None = None  # what `--adapt` chose for these weights

    def of_client(self, client: str, state: Any) -> "TrainedModel":
        """Returns the model of the client with that id and state."""
        predictor, parameters, _ = self.predictor.client_model(self.parameters, state)
        spec = {key: value for key, value in self.spec.items() if key != "clients"}
        return dataclasses.replace(
            self, spec=spec, predictor=predictor, parameters=parameters, client=client
        )


def stored_model(run: Run, checkpoint: Checkpoint) -> TrainedModel:
    """Returns the run's whole predictor, with its parameters as that checkpoint stores them."""
    spec = run.manifest["predictor"]
    predictor = build_predictor(spec)
    parameters = run.parameters(checkpoint, predictor.stored_spec)
    return TrainedModel(run, checkpoint.round, spec, predictor, parameters)


def trained_model(
    run: Run, *, prototype: str | None = None, client: str | None = None, best: bool = False
) -> TrainedModel:
    """Loads one model of a run, with the adaptation that was fitted to it.

    The weights are those of the kept round, or else of the `best` on validation data. Of several
    prototypes it takes the one named, or else the largest. `client` asks for that client's model.
    """
    checkpoint = run.best_checkpoint() if best else run.kept_checkpoint()
    stored = stored_model(run, checkpoint)
    models: dict[Any, Any] = stored.predictor.models(stored.parameters)
    if prototype and None in models:
        raise InputError(f"{run.path} has no prototypes. Leave out --prototype.")
    if client is not None and not stored.predictor.has_client_models:
        raise InputError(f"The clients of {run.path} share their models. Leave out --client.")
    if not best and not run.is_finished(run.last_checkpoint().history):
        rounds = run.manifest["options"]["rounds"]
        _log.warning("%s is unfinished. Using round %d of %d.", run.path, checkpoint.round, rounds)

    spec = stored.spec
    if None not in models:
        largest = max(models, key=lambda name: size_in_bytes(models[name].predictor.stored_spec))
        prototype = check_choice("prototype", prototype or largest, models)
        spec = spec["members"][prototype]
    predictor, parameters, _ = models[prototype or None]
    model = _adapted(TrainedModel(run, checkpoint.round, spec, predictor, parameters, prototype))
    if client is None and predictor.has_shared_model:
        return model
    return model.of_client(*_client_state(stored, checkpoint, client))


def _client_state(
    stored: TrainedModel, checkpoint: Checkpoint, client: str | None
) -> tuple[str, Any]:
    """Returns the client's id and state. Exporting its model counts as that client's own work."""
    states, listed = checkpoint.client_states, stored.spec.get("clients")
    numbers = {entry.id: number for number, entry in states.entries.items()}
    numbers |= {id: number for id, (number, *_) in (listed or {}).items()}
    if client is None and len(numbers) != 1:
        raise InputError(
            f"Each client of {stored.run.path} has a model of its own. Say whose with --client, "
            f"such as --client {next(iter(numbers))!r}. A new client gets one from `fedweave join`."
        )
    role = "training client" if listed else "trained client"
    client = check_choice(role, next(iter(numbers)) if client is None else client, numbers)
    entry = states.entries.get(numbers[client])
    if not entry:
        _log.warning("%r has not trained yet. Its private parts are as they started.", client)
    saved = entry and load_state(states.folder, entry)
    return client, stored.predictor.client_state(stored.parameters, numbers[client], client, saved)


def _adapted(model: TrainedModel) -> TrainedModel:
    """Adds the adaptation that was fitted to these weights, if the model takes one."""
    if not (isinstance(model.predictor, Adapted) and model.predictor.needs_fitting):
        return model
    fitted = load_adaptation(model.run.path, model.parameters.model, model.predictor.unfitted)
    if not fitted:
        _log.warning(
            "--adapt has not been fitted to round %d of %s, so this model adapts to nothing. Run "
            "`fedweave evaluate` first. In a private run, that fits only the last round.",
            model.round,
            model.run.path,
        )
        return model
    parameters = with_fixed(model.parameters, adaptation=fitted.adaptation)
    return dataclasses.replace(model, parameters=parameters, adaptation=fitted.report)
