"""pFedMoE: Yi et al. 2024, "pFedMoE: Data-Level Personalization with Mixture of Experts for
Model-Heterogeneous Personalized Federated Learning", arXiv:2402.01350.

Each client keeps a private extractor of its own architecture, and all share one small extractor. A
private gate mixes their features row by row, and a private head classifies the mix
(`PersonalMixture`). One loss trains all four, and the server averages only the shared extractor.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from keras_models.core.network import ModelFn, Network, require_alike
from keras_models.personalized.mixture import PersonalMixture
from keras_models.personalized.parts import Parts, PersonalModels
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.core.types import ClientResult
from tff_algos.options.local import LocalOptions
from tff_algos.templates.personal import (
    ArchitectureOptions,
    PersonalMethod,
    PersonalProcess,
    PersonalRound,
    train_parts,
)
from tff_algos.templates.setting import RunRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class PfedmoeOptions(Options):
    """pFedMoE's options. `fedweave train --method pfedmoe --help` describes each field."""

    gate_rate_share: float = option(
        0.01, "The gate's learning rate, as a fraction of --learning_rate.", least=0
    )
    gate_width: int = option(32, "Units in the gate's hidden layer.", least=1, below=8193)
    gate_start: float = option(
        0.9,
        "The gate's initial weight on the shared expert. The paper's is 0.5.",
        least=0.01,
        below=1,
    )
    shared_weight: float | None = option(
        None, "A fixed weight on the shared expert, from 0 to 1, in place of the gate.", least=0
    )
    sharing: Literal["average", "none"] = option(
        "average", "With none, each client keeps its own copy of the shared extractor."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.shared_weight or 0) > 1:
            raise InputError(f"shared_weight must be from 0 to 1, not {self.shared_weight}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainOptions(PfedmoeOptions, ArchitectureOptions):
    pass


class Pfedmoe(PersonalMethod[_TrainOptions]):
    options_class = _TrainOptions
    presets: ClassVar = {"paper": {"learning_rate": 0.01, "gate_start": 0.5}}
    form = PersonalMixture
    trains_in_blocks = True

    @staticmethod
    def train(
        options: Any, model: PersonalMixture, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            mixed = model(parts, x, seed, context.row_weights)
            return context.loss(y, mixed.logits) + mixed.penalty, mixed.statistics

        # At the full rate the gate would collapse onto the private expert, which fits sooner.
        slow = context.optimizer(options.gate_rate_share)
        return train_parts(loss, parts, context, frozen, optimizers={"gate": slow})

    def form_settings(self) -> dict[str, Any]:
        return _mixture_settings(self.options)

    @classmethod
    def resolve_options(cls, options: _TrainOptions, request: RunRequest) -> _TrainOptions:
        if options.sharing == "none" and (flags := request.aggregation.requested_features()):
            raise InputError(
                f"pfedmoe can't take {next(iter(flags.values()))}: with --sharing none its clients "
                "send nothing. Leave it out."
            )
        return super().resolve_options(options, request)


def _mixture_settings(options: PfedmoeOptions) -> dict[str, Any]:
    return {
        "gate_width": options.gate_width,
        "gate_start": options.gate_start,
        "shared_weight": options.shared_weight,
        "averaged": options.sharing == "average",
    }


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
    """Builds pFedMoE for a script.

    Args:
        shared_model_fn: Returns a Keras model. All but its last, dense layer is the shared
            extractor.
        private_model_fns: One such function for each private architecture. Models whose features
            are as wide as the shared extractor's train best if their heads start equal.
        options: The gate's settings, and whether the shared extractor is averaged.
        local: How the clients train.
        seed: The seed from which all random draws derive.
        aggregator: Combines the shared extractor's updates. By default the mean by example count.
        strategy: Splits each batch over several devices.
        task: The name of the task. By default classification.
        loss: A loss to use in place of the task's.

    Returns:
        A process whose `next(state, cohort, client_states)` gives the new state, the clients' new
        states and metrics. The caller keeps the clients' states between rounds.
    """
    options, local = options or PfedmoeOptions(), local or LocalOptions()
    if local.adapt or local.logit_adjustment or not private_model_fns:
        raise InputError("pFedMoE needs a private model, and no `adapt` or `logit_adjustment`.")
    model_fns = shared_model_fn, *private_model_fns
    shared, *privates = (Network(for_task(model_fn, task, loss)()) for model_fn in model_fns)
    require_alike(shared, *privates)
    settings = _mixture_settings(options)
    members = [PersonalMixture(private, shared, seed, **settings) for private in privates]
    training = RoundConfig(local, seed, strategy)
    round = PersonalRound(PersonalModels(members), Pfedmoe, options, aggregator)
    return PersonalProcess(round, training)
