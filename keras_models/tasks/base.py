"""The interface of a task. Other code asks these questions, and never which task it has."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from keras_models.base.errors import InputError, one_line
from keras_models.base.lazy import keras, np, tf
from keras_models.base.screening import are_few, people_behind, standing_out
from keras_models.tasks.losses import Loss, LossFn, resolve_loss
from keras_models.tasks.targets import TargetReading

Prediction = dict[str, "tf.Tensor"]  # each tensor has a row for every input row
MetricState = dict[str, "tf.Tensor"]  # the states of two sets of rows add up to that of all
Columns = dict[str, "np.ndarray"]
# Given a title, and perhaps a height and a number of panels, it returns Matplotlib's axes.
NewAxes = Callable[..., Any]
# The one key of a state that is concatenated instead. `auc` takes it as
# [rows, columns, (target, probability)].
RANKED = "ranked"
TYPICAL_ROWS = 1000  # of `typical_targets`
EPSILON = 2.0**-23  # float32's. scikit-learn's log loss clips probabilities here


class Metric(NamedTuple):
    """What is known of a metric without computing it."""

    title: str
    higher_is_better: bool = True
    unit: str = "%"  # for a share from 0 to 1. "target" is the target's, and "own" is unknown
    # If it scores a simple rule and not the model: the metric that it stands beside, and the rule.
    baseline: tuple[str, str] | None = None

    @property
    def sign(self) -> int:
        """The factor that makes a higher score the better one."""
        return 1 if self.higher_is_better else -1

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest possible score."""
        if self.unit == "%":
            return 0.0, 1.0
        if self.unit == "own":
            return -math.inf, math.inf
        return (-math.inf, 1.0) if self.higher_is_better else (0.0, math.inf)

    @property
    def perfect(self) -> float:
        """The score from which errors are measured. For a user's own metric, 0 must stand in."""
        return 0.0 if self.unit == "own" else self.bounds[self.higher_is_better]

    def format(self, score: float | None) -> str:
        """Writes a score as a percentage, or with four significant digits."""
        if score is None:
            return "n/a"
        if self.unit == "%":
            return f"{score:.1%}"
        return f"{score:,.0f}" if abs(score) >= 999.95 else f"{score:#.4g}"


class Withheld(NamedTuple):
    """What a real site leaves out of its scores, because too few people stand behind it."""

    outputs: np.ndarray  # bool[outputs]: the classes, labels or targets that get no score
    metrics: Sequence[str] = ()  # those that would show something of these outputs
    # Whether the other metrics still count these outputs. They must then depend only on totals
    # over the outputs, and the task needs `typical_targets`.
    are_in_totals: bool = False


class Sample(NamedTuple):
    """Some test rows and what a run predicts for them, for the pictures of its report."""

    where: str  # such as "of clients that never trained"
    clients: list[str]  # each row's
    inputs: Columns
    targets: np.ndarray
    prediction: Columns


class Task(TargetReading, abc.ABC):
    """Everything that depends on what a model predicts. docs/extending.md shows how to add one.

    The defaults suit a task that predicts a number for each output, under the key `prediction`.

    Args:
        outputs: The width of the model's head.
        settings: The task's JSON (docs/formats.md). Its `loss`, if any, replaces the default loss.

    Attributes:
        metrics: The metrics that `scores` returns. The first is the main one, and the default.
        has_classes: Whether each row's target is the index of one class, and the prediction has
            its softmax `probabilities`. Label mixes, class weights and calibration need that.
        predicts_whole_rows: Whether a row gets one prediction, and not one at each position.
        reads_windows: Whether examples are windows of tokens that are cut from the rows' text.
        activation: The Keras activation that turns the head's outputs into probabilities, or None
            if they are used as they are.
        default_model: The `--model` of every method. With None, each method has its own default.
        likeliest_model: Of the dense models that a run without a method tries, the first.
        compares_rows: Whether the main metric compares people, so that one alone has no score.
        keeps_own_head: Whether a user's model may keep its last layer, instead of `head`.
        row_level: The keys of a `MetricState` that describe single rows, and stay at a real site.
        by_output: The metrics in which each class or label counts alike, however rare it is.
        withheld_note: What reports say of the `{sites}` at which `withheld` found an output.
        headings: A regular expression for each of the first columns of `prediction_columns`.
        reserves_headings: Whether `predict` renames a kept column of such a name for every task.
        guess_name: What a sentence calls the predictor of `guess`.
        trivial_title: The heading of that predictor's main metric in a table.
        outputs_title: The heading under which reports list the outputs' names.
        caveats: Sentences for the limits in a model card.
        sample_rows: How many rows' predictions a simulated run keeps for `pictures`.
    """

    metrics: ClassVar[Mapping[str, Metric]]
    has_classes: ClassVar[bool] = False
    predicts_whole_rows: ClassVar[bool] = True
    reads_windows: ClassVar[bool] = False
    activation: ClassVar[str | None] = None
    default_model: ClassVar[str | None] = None
    likeliest_model: ClassVar[str | None] = None
    compares_rows: ClassVar[bool] = False
    keeps_own_head: ClassVar[bool] = True
    row_level: ClassVar[Sequence[str]] = (RANKED,)
    by_output: ClassVar[Sequence[str]] = ()
    withheld_note: ClassVar[str] = (
        "At {sites}, a target stands on fewer than five people, so the figures leave it out there."
    )
    headings: ClassVar[Sequence[str]] = ("prediction(_.*)?",)
    reserves_headings: ClassVar[bool] = True
    guess_name: ClassVar[str] = "A constant guess"
    trivial_title: ClassVar[str] = "trivial"
    outputs_title: ClassVar[str] = "Targets"
    caveats: ClassVar[Sequence[str]] = ()
    sample_rows: ClassVar[int] = 0

    positions: tuple[int, ...] = ()  # the shape of logits is [rows, *positions, outputs]
    # Where all of a client's logits would not fit in memory, the rows that are measured at once.
    rows_at_once: int | None = None
    calls_python = False  # whether `measure` does, so that it must get each client's rows alone
    score_limit = 1.0  # a private run clips each client's main metric to the range from 0 to this

    def __init__(self, outputs: int, settings: Mapping[str, Any] | None = None) -> None:
        self.outputs, self.settings = outputs, settings or {}

    @property
    def names(self) -> list[str]:
        """The name of each output. Only the task of a manifest has them."""
        return self.settings["names"]

    @property
    def target_columns(self) -> list[str]:
        """The names of the numbers that a dataset stores as a row's target, if it stores any."""
        return self.names if self.has_labels and not self.has_classes else []

    @property
    def target_names(self) -> list[str]:
        """The names that the input gives: of the `target_columns`, or else of the classes."""
        return self.target_columns or self.names

    @property
    def has_quantities(self) -> bool:
        """Whether the targets are numbers that must have the same unit at every client."""
        return bool(self.target_columns) and not (self.outputs_may_differ or self.reads_series)

    @property
    def target_spec(self) -> tf.TensorSpec:
        """The type of a batch of targets. By default it is a number for each output, or NaN."""
        return tf.TensorSpec([None, self.outputs], tf.float32)

    # A run's options.

    def training_defaults(
        self, options: Mapping[str, Any], *, pretrained: bool, sgd_rate: float | None
    ) -> dict[str, Any]:
        """Returns defaults that replace a method's. The caller drops options that the method lacks.

        Args:
            options: The options that the user gave.
            pretrained: Whether a published model is among those that are trained.
            sgd_rate: The learning rate that suits classes, or None if the optimizer is not SGD.
        """
        return {}

    def too_few_to_choose(self, label_counts: np.ndarray) -> str | None:
        """Says why validation rows would choose among settings by chance, if they would.
        `label_counts` has the training rows of each stratum."""
        return None

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuses a run's options, with their defaults filled in, if they don't suit the task."""
        if options.get("class_weights") and not self.has_classes:
            raise InputError(
                f"--class_weights is for classes, and this task is {self.kind}. Leave it out."
            )

    def resolve_metric(self, metric: str | None) -> str:
        """Returns `metric`, or by default the main one. It refuses one that the task lacks."""
        names = [name for name, known in self.metrics.items() if not known.baseline]
        if metric and metric not in names:
            raise InputError(
                f"{metric} is no metric of {self.kind}. Pass one of {', '.join(names)}."
            )
        return metric or names[0]

    def model_settings(self, loss: str | None) -> dict[str, Any] | None:
        """Returns the `task` of a `ModelSpec` that is trained with the user's `loss`, if any."""
        return {**self.settings, "loss": loss} if loss else dict(self.settings)

    # The head and the loss.

    def head(self, initializer: keras.initializers.Initializer) -> keras.layers.Layer:
        """Builds the layer that turns an extractor's features into logits."""
        return keras.layers.Dense(self.outputs, kernel_initializer=initializer, name="head")

    @abc.abstractmethod
    def default_loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns [rows] values whose mean is the batch's loss. Each may depend on all the rows."""

    def custom_loss(self, function: LossFn, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Calls a user's loss with the arguments that it expects for this task."""
        return function(targets, logits)

    def loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns the loss of each row, [rows]: the user's if there is one, or else the default."""
        loss: Loss | None = self.settings.get("loss")
        if loss is None:
            return self.default_loss(targets, logits)
        try:
            losses = self.custom_loss(self._loss_fn, targets, logits)
            return tf.broadcast_to(losses, tf.shape(logits)[:1])  # a function may return its mean
        except (InputError, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:  # it is the user's code
            raise InputError(
                f"The loss {loss} fails on {self.kind} ({type(error).__name__}: "
                f"{one_line(error, 200)}). It must take {self.target_spec.dtype.name} targets and "
                "the model's outputs, and return a value for each row."
            ) from error

    def loss_gradient(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns the gradient of each row's loss with respect to its logits."""
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = self.loss(targets, logits)
        return tape.gradient(losses, logits)

    def check_loss(self) -> None:
        """Traces a user's loss once, so that a mistake in it shows before any training."""

        def check(targets: tf.Tensor, logits: tf.Tensor) -> None:
            if self.loss_gradient(targets, logits) is None:
                raise InputError(f"The loss {self.settings['loss']} has no gradient.")

        if self.settings.get("loss"):
            logits = tf.TensorSpec([None, *self.positions, self.outputs])
            tf.function(check, autograph=False).get_concrete_function(self.target_spec, logits)

    def check_metric(self, targets: tf.Tensor) -> None:
        """Tries a user's own metric on these targets, if the task has one."""

    @functools.cached_property
    def _loss_fn(self) -> LossFn:
        """It is imported on first use, so that evaluating and exporting don't need its module."""
        return resolve_loss(self.settings["loss"])

    # Predictions and metrics.

    @abc.abstractmethod
    def predict(self, logits: tf.Tensor) -> Prediction:
        """Turns the head's output into a prediction."""

    @abc.abstractmethod
    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        """Returns the trivial predictor's answer, which must not depend on the true one."""

    @abc.abstractmethod
    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        """Counts and sums what the metrics need. `examples` is the number of rows.

        A metric that is no function of sums, such as the AUC, keeps its rows under `RANKED`.
        """

    @abc.abstractmethod
    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        """Computes the metrics in float64, as scikit-learn defines them, or NaN where undefined.

        A vector, such as `recall_by_class`, has one value for each output.
        """

    def answers(self, targets: tf.Tensor, prediction: Prediction) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the true and the predicted answers that a user's own metric gets."""
        return targets, prediction["probabilities" if self.activation else "prediction"]

    def by_prediction(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Turns [rows, *positions, ...] into a row for each position of `x` that is no padding."""
        return values

    def by_row(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Averages [rows, *positions, width] over the positions of `x` that are no padding."""
        return values

    # Scores at real sites. These take NumPy arrays, and each row's person in `people`.

    def summed_apart(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        """Marks each set of rows whose features an update sums apart, such as a class's."""
        return iter(())

    def blurred(self, targets: np.ndarray, people: np.ndarray) -> np.ndarray:
        """Returns the numbers that a site trains on, if an update would show single ones."""
        return targets

    def rows_by_output(self, targets: np.ndarray) -> np.ndarray:
        """Marks the rows that each output is scored on, bool[rows, outputs]."""
        return ~np.isnan(targets)

    def withheld(self, targets: np.ndarray, people: np.ndarray) -> Withheld:
        """Finds the targets that few people have, or in which few differ from all the others.

        By default, one such target withholds every metric.
        """
        rare = are_few(people_behind(self.rows_by_output(targets), people))
        rare |= are_few(people_behind(standing_out(targets), people))
        return Withheld(rare, [*self.metrics] if rare.any() else ())

    def typical_targets(self, label_counts: np.ndarray) -> np.ndarray:
        """Makes up targets like the training population's, on which `guess` can be scored."""
        raise NotImplementedError

    # How models learn from each other and are combined. `SoftmaxTask` has these for probabilities.

    def soften(self, logits: tf.Tensor, temperature: float) -> tf.Tensor:
        """Applies a distillation temperature to logits."""
        return logits

    def soft_targets(self, logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
        """Turns a teacher's logits into what a student learns. Several may be averaged."""
        return logits

    def divergence(self, soft: tf.Tensor, logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
        """Returns the distillation loss, as a mean over rows.

        By default it is the KL between Gaussians of variance T², times T², so T drops out.
        """
        return tf.reduce_mean(tf.square(soft - logits)) / 2

    def average(self, logits: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
        """Returns the logits of the weighted mean of predictions. Axis 0 of both is the models."""
        return tf.reduce_sum(logits * shares[:, None, None], axis=0)

    # Exports, `bless` and `predict`.

    def with_inputs(self, prediction: Prediction, inputs: Mapping[str, tf.Tensor]) -> Prediction:
        """Completes an export's prediction, if that needs the raw inputs."""
        return prediction

    def export_outputs(self, prediction: Prediction, names: tf.Tensor) -> Prediction:
        """Adds what an export returns beside the prediction. `names` has one for each output."""
        return prediction

    def output_layer(self, layers: Any) -> keras.layers.Layer:
        """Builds the layer that ends a `.keras` file, after the logits, from Keras's `layers`."""
        if not self.activation:
            raise InputError(f"A .keras file can't hold a model for {self.kind}. Export a folder.")
        return layers.Activation(self.activation, name="as_probabilities")

    def export_metric(self, asked: str | None, trained_with: str | None) -> str:
        """Returns the metric by which exports are compared, by default that of the export's run."""
        return self.resolve_metric(
            asked or (trained_with if trained_with in self.metrics else None)
        )

    def missing_outputs(self, offered: Sequence[str]) -> str | None:
        """Says why a model with the outputs `offered` can't be scored on this task, if it can't.

        The reason follows the model's name in a sentence.
        """
        absent = sorted({*self.names} - {*offered})
        if self.outputs_may_differ:
            return "has no class in common with the data" if absent == sorted(self.names) else None
        return f"does not predict {absent[0]!r}" if absent else None

    def measure_export(
        self, targets: tf.Tensor, output: Prediction, offered: Sequence[str]
    ) -> MetricState:
        """Measures the `output` of an export's signature. Its outputs are named `offered`, and are
        matched with this task's by name, since the export may come from other data."""
        keys = self.predict(tf.zeros([1, self.outputs]))
        return self.measure(targets, {key: self._aligned(output[key], offered) for key in keys})

    def _aligned(self, values: tf.Tensor, offered: Sequence[str]) -> tf.Tensor:
        """Puts the columns of `values` in the order of `names`, with zeros for absent ones."""
        places = {name: place for place, name in enumerate(offered)}
        columns = [places.get(name, len(offered)) for name in self.names]
        return tf.gather(tf.pad(values, [(0, 0), (0, 1)]), columns, axis=1)

    def prediction_columns(self, output: Columns) -> Columns:
        """Turns the output of an export's signature into the columns that `predict` writes."""
        if self.outputs == 1:
            return {"prediction": output["prediction"][:, 0]}
        return columns_by_name("prediction", output["prediction"], self.names)

    def prediction_notes(self) -> list[str]:
        """Returns what `predict` must say for its output to be understood."""
        return []

    # Reports.

    def pictures(
        self, scores: Mapping[str, Any], sample: Sample | None, new_axes: NewAxes
    ) -> Iterator[tuple[Any, str]]:
        """Draws for a run's report, and yields each chart's axes and caption. `scores` are those of
        the test rows. Real sites give no `sample`."""
        return iter(())

    @property
    def strata_title(self) -> str:
        """What the groups of `stratify` are, as the title of a chart's axis."""
        return f"range of {self.target_columns[0]}"

    def describe_targets(self) -> dict[str, list[str]]:
        """Words the statistics of `fit` for `inspect`: a title, and a text for each target."""
        return {}

    def describe_prediction(self, label: str, names: str) -> str:
        """Completes "It predicts …", given the label's column and the list of outputs as text."""
        return names


def near_zero(initializer: keras.initializers.Initializer) -> keras.initializers.Initializer:
    """Starts a head with a neutral prediction, where noise would take many rounds to unlearn."""
    return keras.initializers.RandomNormal(stddev=0.01, seed=getattr(initializer, "seed", 0))


def columns_by_name(prefix: str, values: np.ndarray, names: Sequence[str]) -> Columns:
    """Splits [rows, outputs] into a column `PREFIX_NAME` for each output."""
    return {f"{prefix}_{name}": column for name, column in zip(names, values.T, strict=True)}


def mean_of_known(values: tf.Tensor) -> tf.Tensor:
    """Averages the values that are not NaN."""
    known = ~tf.math.is_nan(values)  # not as a mask, whose shape could not be vectorised
    total = tf.reduce_sum(tf.where(known, values, tf.zeros_like(values)))
    return total / tf.math.count_nonzero(known, dtype=values.dtype)


def auc(ranked: tf.Tensor) -> tf.Tensor:
    """Computes the area under the ROC curve for each column of a `RANKED`. A tie counts half."""
    targets, scores = tf.unstack(tf.transpose(ranked), 2)
    negative, positive = (tf.cast(tf.equal(targets, value), tf.float64) for value in (0, 1))
    negatives = tf.sort(tf.where(tf.equal(targets, 0), scores, np.inf))
    twice_below = sum(tf.searchsorted(negatives, scores, side) for side in ("left", "right"))
    pairs = tf.reduce_sum(negative, axis=1) * tf.reduce_sum(positive, axis=1)
    return tf.reduce_sum(tf.cast(twice_below, tf.float64) * positive, axis=1) / 2 / pairs


def count(values: tf.Tensor, length: int) -> tf.Tensor:
    """Counts how often each of 0 to `length` - 1 occurs. Negative values are left out."""
    # Under `tf.vectorized_map`, a negative segment would be added to a neighbour's.
    counted = tf.cast(values >= 0, values.dtype)
    return tf.math.unsorted_segment_sum(counted, tf.maximum(values, 0), length)
