"""Builds the `tff.aggregators` factories that a run's options ask for."""

import dataclasses
import logging
import math
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.base.tff_compat import find_encoder, find_query
from keras_models.core.structures import Nested, size_in_bytes
from tff_algos.aggregators.mean import PlainMeanFactory, WeightedFactory
from tff_algos.aggregators.top_k import SumFactory, TopKMeanFactory
from tff_algos.aggregators.trimmed import TrimmedMeanFactory
from tff_algos.core.noise_ops import with_noise
from tff_algos.options.rounds import AggregationOptions

# What TFF's `EncodedSumFactory` takes has no public path.
_ENCODERS = "tensorflow_model_optimization.python.core.internal.tensor_encoding.encoders"
_DEFAULT_TRIM = 0.25
_MAX_ENTRY = 32.0  # bounds an update's entries in a secure sum without a clip
_RESIDUE_BITS = 62
_MAX_DIGIT = 2.0**60  # of a secure sum's total, with room for its sign and for rounding
_RANGE_STEPS = 2**20  # a client's share of that range is rounded down to such steps
_PACKED_BITS = 28  # the library's bit packing uses this many bits of an int32
_MIN_COMPRESSED = 256  # smaller tensors are not compressed


@dataclasses.dataclass(frozen=True)
class Aggregation:
    """How a round combines its clients' updates: by default, with their weighted mean.

    If ε protects clients, the options' `noise_multiplier` and `update_clip` must be set.
    """

    options: AggregationOptions = dataclasses.field(default_factory=AggregationOptions)
    cohort: float = 1.0  # the cohort's expected size
    max_examples: int = 1  # the most that a client has, which bounds a secure sum

    @property
    def private(self) -> bool:
        return self.options.private

    @property
    def plain_clip(self) -> float | None:
        """The norm that clients clip to. It is None if the noisy mean clips instead."""
        return None if self.options.protects_clients else self.options.update_clip

    @property
    def hides_clients(self) -> bool:
        return self.options.hides_clients

    def mean(self) -> WeightedFactory:
        """Returns the mean. A noisy one weighs clients equally and divides by `cohort`."""
        if self.options.protects_clients:
            return tff.aggregators.as_weighted_aggregator(self.noisy_mean())
        if self.options.aggregation != "mean":
            return TrimmedMeanFactory(self._trimmed_share)
        if any(sums := self.inner_sums(stacked=False)):
            return tff.aggregators.MeanFactory(*sums, no_nan_division=True)
        return PlainMeanFactory()

    def expert_mean(self, experts: int) -> WeightedFactory:
        """Returns the mean of `ExpertUpdates`, for each of that many experts."""
        if self.options.aggregation != "mean":
            return TrimmedMeanFactory(self._trimmed_share, experts=experts)
        return TopKMeanFactory(experts, *self.inner_sums(stacked=True))

    def noisy_mean(self) -> SumFactory:
        """Builds TFF's `gaussian_fixed` by hand, since that takes no other sum or generator."""
        clip, multiplier = self.options.update_clip, self.options.noise_multiplier
        assert clip and multiplier
        noisy_sum = _noisy_sum(clip, clip * multiplier)
        return tff.aggregators.DifferentiallyPrivateFactory(
            find_query("NormalizedQuery")(noisy_sum, float(self.cohort)),
            _secure_sum(clip) if self.options.secure_sum else None,
        )

    def check_statistics(self, statistics: Nested) -> None:
        """Refuses a private run in which clients would upload batch-norm `statistics`."""
        if self.private and tf.nest.flatten(statistics):
            raise InputError(
                "A private run can't train batch norm: its statistics describe the clients' rows, "
                "and noise on them breaks the model. Use group norm (resnet8+gn), or freeze it."
            )

    def upload_bytes(self, spec: Nested, *, stacked: bool = False) -> int:
        """Returns these tensors' size after any compression. `stacked` adds an axis of experts."""

        def size(tensor: tf.TensorSpec) -> int:
            if not self._compresses(tensor, stacked):
                return size_in_bytes(tensor)
            bits = tensor.shape.num_elements() * self.options.compress_bits
            return 4 * math.ceil(bits / _PACKED_BITS) + 8  # 8 bytes hold the minimum and maximum

        return sum(map(size, tf.nest.flatten(spec)))

    def sum(self, values: tff.Value) -> tff.Value:
        """Sums a structure of numbers over the clients, securely if the options ask."""
        return sum_over_clients(values, secure=self.options.secure_sum)

    @property
    def _trimmed_share(self) -> float:
        if self.options.aggregation == "median":
            return 0.5
        return _DEFAULT_TRIM if self.options.trimmed_share is None else self.options.trimmed_share

    def inner_sums(self, *, stacked: bool) -> tuple[SumFactory | None, SumFactory | None]:
        """Returns the factories that sum the weighted values and the weights. None is plain."""
        if self.options.secure_sum:
            heaviest, entry = float(self.max_examples), self.options.update_clip or _MAX_ENTRY
            return _secure_sum(heaviest * entry), tff.aggregators.SecureSumFactory(heaviest, 0.0)
        if not self.options.compress_bits:
            return None, None
        encoders = find_encoder(_ENCODERS)

        def encoder(spec: tf.TensorSpec) -> object:
            rounding = encoders.uniform_quantization(self.options.compress_bits)
            chosen = rounding if self._compresses(spec, stacked) else encoders.identity()
            return encoders.as_gather_encoder(chosen, spec)

        return tff.aggregators.EncodedSumFactory(encoder), None

    def _compresses(self, spec: tf.TensorSpec, stacked: bool) -> bool:
        """Selects kernels only. Rounding a vector saves little, and could make a variance < 0."""
        is_kernel = spec.shape.rank - stacked >= 2 and spec.shape.num_elements() >= _MIN_COMPRESSED
        return bool(self.options.compress_bits and is_kernel)


def sum_over_clients(values: tff.Value, *, secure: bool) -> tff.Value:
    """Sums a structure of numbers over the clients, inside a federated computation.

    A secure sum is exact for integers. It rounds a float32 to steps of 2⁻²⁴, and a float64 to
    steps of 2⁻⁴⁰. A tensor's total is NaN if a client's is not finite, or if the clients' largest
    entries add up to 2³⁶ (for a float64, to 2¹⁰⁰).
    """
    specs = tff.types.type_to_tf_tensor_specs(values.type_signature.member)
    if not (secure and tf.nest.flatten(specs)):
        return tff.federated_sum(values)

    @tff.tensorflow.computation(values.type_signature.member)
    def encode(value: Nested) -> Nested:
        return tf.nest.map_structure(_to_residues, value), tf.nest.map_structure(_range_used, value)

    @tff.tensorflow.computation(encode.type_signature.result)
    def decode(totals: Nested) -> Nested:
        return tf.nest.map_structure(_from_residues, *totals, specs)

    total = tff.federated_secure_sum_bitwidth(tff.federated_map(encode, values), _RESIDUE_BITS)
    return tff.federated_map(decode, total)


def _noisy_sum(clip: float, deviation: float) -> Any:
    """Returns tensorflow-privacy's Gaussian sum, with noise from the cryptographic generator."""
    query = find_query("GaussianSumQuery")(clip, deviation)
    with_usual_noise = query.get_noised_result

    def get_noised_result(total: Nested, state: Any) -> tuple[Nested, Any, Any]:
        _, state, event = with_usual_noise((), state)
        return with_noise(total, state.stddev), state, event

    query.get_noised_result = get_noised_result
    return query


def _secure_sum(bound: float) -> SumFactory:
    """Sums all tensors as one vector: TFF takes seconds to trace a secure sum of many."""
    tf.get_logger().addFilter(_hide_unused_assertion)
    return tff.aggregators.concat_factory(tff.aggregators.SecureSumFactory(bound))


def _hide_unused_assertion(record: logging.LogRecord) -> bool:
    """TFF's secure sum leaves an assertion unused, which TensorFlow would log as an error."""
    return "Operation 'assert_less_equal" not in record.getMessage()


def _units(dtype: tf.DType) -> list[float]:
    """Returns the units of the digits in which a secure sum adds floats of this type."""
    return [2.0**40, 1.0, 2.0**-40] if dtype == tf.float64 else [2.0**-24]


def _to_residues(number: tf.Tensor) -> tf.Tensor:
    """Encodes numbers as signed digits, which are stacked along a new axis."""
    if not number.dtype.is_floating:
        return tf.cast(number[None], tf.int64) % 2**_RESIDUE_BITS
    digits, rest = [], tf.cast(number, tf.float64)
    for unit in _units(number.dtype):
        digits.append(tf.round(rest / unit))
        rest -= digits[-1] * unit
    return tf.saturate_cast(tf.stack(digits), tf.int64) % 2**_RESIDUE_BITS


def _range_used(number: tf.Tensor) -> tf.Tensor:
    """Returns how many `_RANGE_STEPS` the largest entry takes. A NaN takes them all."""
    step = _MAX_DIGIT * _units(number.dtype)[0] / _RANGE_STEPS
    steps = tf.abs(tf.cast(number, tf.float64)) / step
    steps = tf.where(steps < _RANGE_STEPS, steps, _RANGE_STEPS)
    return tf.cast(tf.maximum(tf.reduce_max(steps), 0), tf.int64)


def _from_residues(totals: tf.Tensor, range_used: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    half = 2 ** (_RESIDUE_BITS - 1)
    digits = tf.unstack((totals + half) % (2 * half) - half)
    if not spec.dtype.is_floating:
        return tf.cast(digits[0], spec.dtype)
    pairs = zip(digits, _units(spec.dtype), strict=True)
    total = sum(tf.cast(digit, tf.float64) * unit for digit, unit in pairs)
    return tf.cast(tf.where(range_used < _RANGE_STEPS, total, math.nan), spec.dtype)
