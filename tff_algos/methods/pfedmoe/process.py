"""pFedMoE's client: one cross-entropy trains both extractors, the gate and the head together."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.network import ModelFn, Network, require_alike
from keras_models.options import InputError
from keras_models.personal.mixture import PersonalMixture
from keras_models.personal.parts import Parts, PersonalModels
from tff_algos.methods.pfedmoe.options import PfedmoeOptions
from tff_algos.options import LocalOptions
from tff_algos.personal.method import PersonalMethod
from tff_algos.personal.options import ArchitectureOptions
from tff_algos.personal.process import PersonalProcess
from tff_algos.personal.work import Outcome, PersonalWork, train_parts
from tff_algos.visits import Training, Visit


class MixtureWork(PersonalWork):
    def train(
        self, model: PersonalMixture, parts: Parts, visit: Visit, held: Collection[str]
    ) -> Outcome:
        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            mixed = model(parts, x, seed)
            return visit.fit(y, mixed.logits) + mixed.penalty, mixed.statistics

        # At the others' rate the gate collapses onto the private expert, which fits sooner.
        slow = visit.optimizer(self.options.gate_rate_share)
        return train_parts(loss, parts, visit, held, optimizers={"gate": slow})


def build_pfedmoe(
    shared_model_fn: ModelFn,
    private_model_fns: Sequence[ModelFn],
    *,
    options: PfedmoeOptions | None = None,
    local: LocalOptions | None = None,
    seed: int = 0,
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
    strategy: tf.distribute.Strategy | None = None,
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
    shared, *privates = (Network(model_fn()) for model_fn in (shared_model_fn, *private_model_fns))
    require_alike(shared, *privates)
    members = [PersonalMixture(own, shared, seed, **options.form_settings()) for own in privates]
    training = Training(local, seed, strategy)
    return PersonalProcess(PersonalModels(members), MixtureWork(options), training, aggregator)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options(PfedmoeOptions, ArchitectureOptions):
    pass


class Pfedmoe(PersonalMethod):
    options_class = _Options
    form, work_class = PersonalMixture, MixtureWork

    def form_settings(self) -> dict[str, Any]:
        return self.options.form_settings()

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        return "with --sharing none its clients send nothing" if options.sharing == "none" else None
