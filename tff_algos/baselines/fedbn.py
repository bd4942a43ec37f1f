"""FedBN (Li et al. 2021, arXiv:2102.07623): FedAvg, except that batch norm stays at the client."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.personalized.baselines import LocalLayers, find_layers
from keras_models.personalized.parts import Parts
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Groups
from tff_algos.core.types import ClientResult, Metrics
from tff_algos.templates.averaging import supervised_update
from tff_algos.templates.personal import PersonalMethod, PersonalWork


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedBnOptions(Options):
    local_layers: tuple[str, ...] = option(
        ("BatchNormalization",),
        "Layers that stay at each client. Give a layer's name, its class, its position among the "
        "layers with weights (from 1), or the word head.",
    )


class LocalLayersWork(PersonalWork):
    def train(
        self, model: LocalLayers, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        def mask(gradients: Groups) -> Groups:
            pairs = zip(gradients["model"], model.is_kept.trainable, strict=True)
            return {
                "model": tuple(g if kept or not frozen else tf.zeros_like(g) for g, kept in pairs)
            }

        done = supervised_update(model.network, model.join(parts), context, adjust_gradients=mask)
        return done._replace(weights=model.split(done.weights))


class FedBn(PersonalMethod[FedBnOptions]):
    options_class = FedBnOptions
    defaults: ClassVar = {"rounds": 100}
    default_models = ("resnet8-16", "mlp")
    form, work_class = LocalLayers, LocalLayersWork

    def form_settings(self) -> dict[str, Any]:
        return {"layers": self._layers}

    def warnings(self, history: Sequence[Metrics]) -> list[str]:
        advice = "No layer stays at the clients, so this is FedAvg. Name some with --local_layers."
        return [] if self._layers else [advice]

    @functools.cached_property
    def _layers(self) -> list[int]:
        return find_layers(Network(self.setting.start_model()), self.options.local_layers)
