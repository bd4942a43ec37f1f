"""The process of the sparse round, which writes the changed experts over the old ones."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.experts.budgets import UNLIMITED
from tff_algos.core.types import Client, Metrics, ServerState
from tff_algos.methods.ddome.extensions.round import SparseRound
from tff_algos.methods.ddome.process import DdomeProcess
from tff_algos.methods.ddome.server import with_experts

_ALIGNMENT = 64  # bytes. TensorFlow reads only memory so aligned without copying it


class SparseProcess(DdomeProcess):
    """Call `run_round`, since `next` returns only the rows that changed."""

    round: SparseRound

    def client(
        self, data: Any, *, id: int | str, anchor: int | None = None, budget: int = UNLIMITED
    ) -> Client:
        limit = {"budget": tf.constant(budget, tf.int64)} if self.predictor.bank.is_mixed else {}
        return {**super().client(data, id=id, anchor=anchor), **limit}

    def run_round(self, state: ServerState, *clients: Any) -> tuple[ServerState, Metrics]:
        """Trains one round. The new state shares its experts with `state`, which is used up."""
        stored = tf.nest.map_structure(_aligned, (state.model.experts, state.optimizer["experts"]))
        output = self.next(with_experts(state, *tf.nest.map_structure(_viewed, stored)), *clients)
        state = with_experts(output.state, *stored)
        for stack, rows in zip(self.round.stacks(state), output.state.model.experts, strict=True):
            for old, new in zip(*map(tf.nest.flatten, (stack, rows.values)), strict=True):
                old[rows.keys] = new
        return state, output.metrics


def _aligned(array: np.ndarray) -> np.ndarray:
    """Returns `array` if it is aligned and writable, and otherwise a copy that is."""
    if array.flags.carray and array.ctypes.data % _ALIGNMENT == 0:
        return array
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    copy: np.ndarray = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


def _viewed(array: np.ndarray) -> tf.Tensor:
    """Returns a tensor over the array's own memory. `tf.constant` would copy it."""
    if not array.size:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
