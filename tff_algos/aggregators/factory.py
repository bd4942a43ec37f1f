"""From a run's options to the `tff.aggregators` factories that its rounds use."""

import dataclasses
import math
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy
from tensorflow_model_optimization.python.core.internal import tensor_encoding

from keras_models.base.errors import InputError
from keras_models.core.structures import size_in_bytes
from tff_algos.aggregators.mean import PlainMeanFactory
from tff_algos.aggregators.top_k import SumFactory, TopKMeanFactory
from tff_algos.aggregators.trimmed import TrimmedMeanFactory
from tff_algos.core.types import CLIENT_METRICS_SPEC, ClientMetrics
from tff_algos.options.rounds import AggregationOptions

_DEFAULT_TRIM = 0.25
_LARGEST_ENTRY = 32.0  # of an update that is summed securely without a clip
_RESIDUE_BITS, _FIXED_POINT = 56, 2.0**12  # for reports that are summed securely
_PACKED_BITS = 28  # of an int32, by the library's bit packing
_MIN_COMPRESSED = 256  # numbers in a tensor

# TFF's secure sum leaves an assertion unused, which TensorFlow would report as an error.
tf.get_logger().addFilter(lambda record: "Operation 'assert_less_equal" not in record.getMessage())


@dataclasses.dataclass(frozen=True)
class Aggregation:
    """By default the plain mean. A private one needs a settled `noise_multiplier` and clip."""

    options: AggregationOptions = dataclasses.field(default_factory=AggregationOptions)
    cohort: float = 1.0  # its expected size
    most_examples: int = 1  # of any client: a secure sum needs a bound

    @property
    def private(self) -> bool:
        return self.options.private

    @property
    def plain_clip(self) -> float | None:
        """A private aggregator clips by itself."""
        return None if self.private else self.options.update_clip

    @property
    def hides_clients(self) -> bool:
        return self.private or self.options.secure_sum

    def mean(self) -> tff.aggregators.WeightedAggregationFactory:
        """A private one weighs clients alike, and divides by the expected cohort."""
        if self.private:
            return tff.aggregators.as_weighted_aggregator(self.noisy_mean())
        if self.options.aggregation != "mean":
            return TrimmedMeanFactory(self._trimmed_share)
        if any(sums := self.inner_sums(stacked=False)):
            return tff.aggregators.MeanFactory(*sums, no_nan_division=True)
        return PlainMeanFactory()

    def expert_mean(self, experts: int) -> tff.aggregators.WeightedAggregationFactory:
        if self.options.aggregation != "mean":
            return TrimmedMeanFactory(self._trimmed_share, by_expert=True)
        return TopKMeanFactory(experts, *self.inner_sums(stacked=True))

    def noisy_mean(self) -> SumFactory:
        """TFF's `gaussian_fixed`, which by that name can't take a secure sum."""
        clip, multiplier = self.options.update_clip, self.options.noise_multiplier
        assert clip and multiplier
        noisy_sum = tensorflow_privacy.GaussianSumQuery(clip, clip * multiplier)
        return tff.aggregators.DifferentiallyPrivateFactory(
            tensorflow_privacy.NormalizedQuery(noisy_sum, float(self.cohort)),
            _secure_sum(clip) if self.options.secure_sum else None,
        )

    def check_statistics(self, statistics: Any) -> None:
        """`statistics` are those of the weights that travel."""
        if self.private and tf.nest.flatten(statistics):
            raise InputError(
                "A private run can't train batch norm: its statistics describe the clients' rows, "
                "and noise on them breaks the model. Use group norm (resnet8+gn), or freeze it."
            )

    def upload_bytes(self, spec: Any, *, stacked: bool = False) -> int:
        def size(one: tf.TensorSpec) -> int:
            if not self._compresses(one, stacked):
                return size_in_bytes(one)
            bits = one.shape.num_elements() * self.options.compress_bits
            return 4 * math.ceil(bits / _PACKED_BITS) + 8  # with its least and greatest number

        return sum(map(size, tf.nest.flatten(spec)))

    def total(self, reports: Any, bytes_down: int, bytes_up: int) -> Any:
        """The cohort's `ClientMetrics`. A private round's clients send none, so it is that of the
        expected cohort, from these bytes for each client."""
        if not self.private:
            return self.sum(reports)
        expected = {"examples": 1, "bytes_down": bytes_down, "bytes_up": bytes_up}

        @tff.tensorflow.computation
        def nominal() -> ClientMetrics:
            return ClientMetrics._make(
                tf.constant(math.ceil(self.cohort * expected.get(name, 0)), spec.dtype)
                for name, spec in CLIENT_METRICS_SPEC._asdict().items()
            )

        return tff.federated_eval(nominal, tff.SERVER)

    def sum(self, values: Any) -> Any:
        """Of a structure of counts and losses at the clients."""
        if not self.options.secure_sum:
            return tff.federated_sum(values)
        specs = tff.types.type_to_tf_tensor_specs(values.type_signature.member)
        encode = tff.tensorflow.computation(
            lambda own: tf.nest.map_structure(_to_residue, own), specs
        )
        total = tff.federated_secure_sum_bitwidth(tff.federated_map(encode, values), _RESIDUE_BITS)

        @tff.tensorflow.computation(encode.type_signature.result)
        def decode(residues: Any) -> Any:
            return tf.nest.map_structure(_from_residue, residues, specs)

        return tff.federated_map(decode, total)

    @property
    def _trimmed_share(self) -> float:
        share = self.options.trimmed_share
        return (
            0.5
            if self.options.aggregation == "median"
            else _DEFAULT_TRIM
            if share is None
            else share
        )

    def inner_sums(self, *, stacked: bool) -> tuple[SumFactory | None, SumFactory | None]:
        """The inner factories, of weighted values and of weights."""
        if self.options.secure_sum:
            heaviest, entry = float(self.most_examples), self.options.update_clip or _LARGEST_ENTRY
            return _secure_sum(heaviest * entry), tff.aggregators.SecureSumFactory(heaviest, 0.0)
        if not self.options.compress_bits:
            return None, None
        encoders = tensor_encoding.encoders

        def encoder(spec: tf.TensorSpec) -> Any:
            rounding = encoders.uniform_quantization(self.options.compress_bits)
            chosen = rounding if self._compresses(spec, stacked) else encoders.identity()
            return encoders.as_gather_encoder(chosen, spec)

        return tff.aggregators.EncodedSumFactory(encoder), None

    def _compresses(self, spec: tf.TensorSpec, stacked: bool) -> bool:
        """Only kernels. Rounding a vector saves little, and could make a variance negative."""
        is_kernel = spec.shape.rank - stacked >= 2 and spec.shape.num_elements() >= _MIN_COMPRESSED
        return bool(self.options.compress_bits and is_kernel)


def _secure_sum(bound: float) -> SumFactory:
    """As one vector: TFF takes seconds to trace a secure sum of many tensors."""
    return tff.aggregators.concat_factory(tff.aggregators.SecureSumFactory(bound))


def _to_residue(number: tf.Tensor) -> tf.Tensor:
    """Counts stay exact, and a loss, which may be negative, becomes fixed-point."""
    whole = tf.round(number * _FIXED_POINT) if number.dtype.is_floating else number
    return tf.saturate_cast(whole, tf.int64) % 2**_RESIDUE_BITS


def _from_residue(total: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    half = 2 ** (_RESIDUE_BITS - 1)
    whole = tf.cast((total + half) % (2 * half) - half, spec.dtype)
    return whole / _FIXED_POINT if spec.dtype.is_floating else whole
