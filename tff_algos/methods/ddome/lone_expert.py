"""DDOME's round for one expert without a gate, which is as fast as FedAvg's."""

from typing import Any

import tensorflow as tf

from keras_models.core.structures import stack, view
from tff_algos.aggregators.top_k import ExpertUpdates
from tff_algos.client.context import ClientContext
from tff_algos.core.types import Client, ServerState
from tff_algos.methods.ddome.client import Sent
from tff_algos.methods.ddome.round import DdomeRound
from tff_algos.rounds.round import Blocks, ClientOutput, Selected
from tff_algos.rounds.uploads import Mean, Upload


class LoneExpertRound(DdomeRound):
    """Clients have nothing to select, so the expert is broadcast, and its mean needs no keys."""

    variants = 1  # there are no anchors

    def distribute(self, state: Any, cohort: Any, client_states: Any, send_all: bool) -> Any:
        return super().distribute(state, cohort, client_states, send_all=True)

    def choose(self, sent: Sent, client: Client) -> tf.Tensor:
        return tf.zeros([1], tf.int32)

    def client_step(self, received: Selected, state: Any, context: ClientContext) -> ClientOutput:
        output = super().client_step(received, state, context)
        update = view(output.uploads["experts"].values, 0)
        return output._replace(uploads={**output.uploads, "experts": update})

    def uploads(self) -> dict[str, Upload]:
        return {**super().uploads(), "experts": Mean()}

    def server_step(self, state: ServerState, totals: dict[str, Any]) -> ServerState:
        mean = ExpertUpdates(tf.zeros([1], tf.int32), stack([totals["experts"]]))
        return super().server_step(state, {**totals, "experts": mean})

    def blocks(self) -> Blocks | None:
        return Blocks(padded=True)
