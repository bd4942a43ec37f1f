"""Builds pFedMoE as a process, for scripts."""

from collections.abc import Sequence

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.network import ModelFn, Network, require_alike
from keras_models.personalized.mixture import PersonalMixture
from keras_models.personalized.parts import PersonalModels
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.client.context import RoundConfig
from tff_algos.methods.pfedmoe.client import MixtureWork
from tff_algos.methods.pfedmoe.options import PfedmoeOptions
from tff_algos.options.local import LocalOptions
from tff_algos.templates.personalized.process import PersonalProcess


def build_pfedmoe(
    shared_model_fn: ModelFn,
    private_model_fns: Sequence[ModelFn],
    *,
    options: PfedmoeOptions | None = None,
    local: LocalOptions | None = None,
    seed: int = 0,
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
    strategy: tf.distribute.Strategy | None = None,
    task: str | None = None,
    loss: Loss | None = None,
) -> PersonalProcess:
    """pFedMoE. `next(state, cohort, client_states)` gives `(state, client_states, metrics)`.

    Args:
        shared_model_fn: A classifier. All but its last, dense layer is the shared extractor.
        private_model_fns: A classifier of each architecture. Those of the shared extractor's
            width train best if their heads start equal.
    """
    options, local = options or PfedmoeOptions(), local or LocalOptions()
    if local.adapt or not private_model_fns:
        raise InputError("pFedMoE needs at least one private model, and no `adapt`.")
    model_fns = shared_model_fn, *private_model_fns
    shared, *privates = (Network(for_task(model_fn, task, loss)()) for model_fn in model_fns)
    require_alike(shared, *privates)
    members = [PersonalMixture(own, shared, seed, **options.form_settings()) for own in privates]
    training = RoundConfig(local, seed, strategy)
    return PersonalProcess(PersonalModels(members), MixtureWork(options), training, aggregator)
