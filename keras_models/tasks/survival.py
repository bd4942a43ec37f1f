"""Survival: each row has a time, at which either its event happened or its follow-up ended."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from keras_models.base.errors import InputError
from keras_models.base.lazy import keras, np, tf
from keras_models.base.people import MIN_PEOPLE
from keras_models.base.screening import are_few, count_people, people_behind, runs_of_people
from keras_models.tasks import censoring
from keras_models.tasks.base import (
    EPSILON,
    RANKED,
    Columns,
    Metric,
    MetricState,
    NewAxes,
    Prediction,
    Sample,
    Task,
    Withheld,
    columns_by_name,
    near_zero,
)
from keras_models.tasks.classification import Classification
from keras_models.tasks.targets import Labels, Targets, column_means

INTERVALS = 20
_ROUND_STEPS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
_MAX_LOGIT = 20  # a wild row must not overflow the loss
_EVENTS_TO_CHOOSE = 500  # in training, which leaves about 50 for validation
_RISK_GROUPS = ("lowest third of risk", "middle third", "highest third")
_CURVES = {"predicted": "predicted_by_time", "observed": "observed_by_time"}


class Survival(Task):
    """The hazard is constant within each of `INTERVALS` equal intervals, and the last one has no
    end. An output is the logarithm of its interval's hazard, relative to the training rows' mean.

    A row's likelihood needs no other row, unlike Cox's, so federated and pooled fits agree.
    """

    kind = "survival"
    metrics: ClassVar = {
        "concordance": Metric("concordance"),
        "integrated_brier": Metric("integrated Brier", False, ""),
        "log_loss": Classification.metrics["log_loss"],
    }
    default_scheme = "iid"
    likeliest_model = "linear"
    keeps_own_head = False
    compares_rows = True
    headings = ("risk", "survival_.*")
    reserves_headings = False
    trivial_title = "concordance, one hazard for all"
    outputs_title = "Times of the survival curve"
    strata_title = "outcome"
    withheld_note = (
        "At {sites}, the survival curves leave out the times that fewer than five people stand "
        "behind. A site with one to four events gives no score."
    )
    sample_rows = 3000

    def __init__(self, outputs: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(outputs, settings)
        self.step = self.settings.get("step", 1.0)
        self.hazard = self.settings.get("hazard", 1 / outputs)  # of one interval
        self.times = (self.step * np.arange(1, outputs + 1)).astype(
            np.float32
        )  # the intervals' ends

    @classmethod
    def read_targets(cls, labels: Labels) -> Targets:
        if len(labels.columns) != 2:
            raise InputError(
                "--task survival needs two columns, as in --label time,event. The event is 1 if it "
                "happened at that time, and 0 if the follow-up ended there."
            )
        targets = labels.as_numbers(cls.kind, flags=labels.columns[1:])
        (time, event), (times, events) = labels.columns, targets.values.T
        if np.isin(times, (0, 1)).all() and not np.isin(events, (0, 1)).all():
            raise InputError(f"{time!r} holds only 0 and 1. Pass --label {event},{time}.")
        problems = {
            f"the row has no time in {time!r}. Fill it in, or remove the row.": np.isnan(times),
            f"the time in {time!r} is negative. Count it from the start of follow-up.": times < 0,
            f"{event!r} must be 1 for an event, or 0 for a censored row.": ~np.isin(events, (0, 1)),
        }
        for problem, rows in problems.items():
            for row in np.flatnonzero(rows).tolist():
                targets.faults.setdefault(row, problem)
        return targets

    @classmethod
    def check_targets(cls, targets: Targets, labels: Labels) -> list[str]:
        times, events = targets.values[labels.is_main].T
        if not (times.any() and events.any()) and not labels.at_site:
            raise InputError(
                f"{labels.input_name} has no event, or no time above 0, so there is nothing to "
                "predict. Check --label."
            )
        return [f"{int(events.sum()):,} of {len(events):,} rows have an event."]

    @classmethod
    def stratify(cls, targets: Targets) -> tuple[list[str], np.ndarray]:
        return ["censored", "event"], targets.values[:, 1].astype(int)

    @classmethod
    def fit(cls, names: list[str], values: np.ndarray) -> dict[str, Any]:
        """The intervals end about two standard deviations past the mean time. They have a round
        length, so that sites and a simulation choose alike, and no exact moment is published."""
        time, event = column_means(values)
        deviation = math.sqrt(column_means((values[:, :1] - time) ** 2)[0])
        step = _round_number((abs(time) + 2 * deviation or INTERVALS) / INTERVALS)
        hazard = event * step / time if min(event, time) > 0 else 1 / INTERVALS
        ends = (float(f"{step * number:.6g}") for number in range(1, INTERVALS + 1))
        return {
            **super().fit([np.format_float_positional(end, trim="-") for end in ends], values),
            "columns": names,
            "step": step,
            "hazard": float(f"{hazard:.2g}"),
        }

    @property
    def target_columns(self) -> list[str]:
        return self.settings["columns"]

    @property
    def target_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, 2], tf.float32)

    def training_defaults(
        self, options: Mapping[str, Any], *, pretrained: bool, sgd_rate: float | None
    ) -> dict[str, Any]:
        """The server's few rows hold very few events, which a model would learn by heart."""
        return {"pretrain_steps": 0, **({} if sgd_rate is None else {"gradient_clip": 4.0})}

    def too_few_to_choose(self, label_counts: np.ndarray) -> str | None:
        if label_counts[1:].sum() >= _EVENTS_TO_CHOOSE:
            return None
        return f"There are under {_EVENTS_TO_CHOOSE} events"

    def head(self, initializer: keras.initializers.Initializer) -> keras.layers.Layer:
        from keras_models.tasks.hazard_head import ProportionalHazards  # which imports Keras

        initializer = near_zero(initializer)
        return ProportionalHazards(self.outputs, kernel_initializer=initializer, name="head")

    def default_loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns the negative log-likelihood, but for a constant."""
        steps, events = targets[:, :1] / self.step, targets[:, 1]
        lengths = np.array([1] * (self.outputs - 1) + [np.inf], np.float32)
        exposure = tf.clip_by_value(steps - np.arange(self.outputs, dtype=np.float32), 0, lengths)
        last = tf.clip_by_value(tf.cast(tf.math.ceil(steps[:, 0]), tf.int32), 1, self.outputs) - 1
        at_event = tf.reduce_sum(logits * tf.one_hot(last, self.outputs), axis=1)
        return tf.reduce_sum(self._hazards(logits) * exposure, axis=1) - events * at_event

    def _hazards(self, logits: tf.Tensor) -> tf.Tensor:
        excess = tf.nn.relu(logits - _MAX_LOGIT)  # from there on it grows in a straight line
        return self.hazard * tf.exp(logits - excess) * (1 + excess)

    def predict(self, logits: tf.Tensor) -> Prediction:
        """`risk` is the logarithm of the mean hazard, relative to the training rows' mean."""
        return {
            "risk": tf.reduce_logsumexp(logits, axis=1) - math.log(self.outputs),
            "survival": tf.exp(-tf.cumsum(self._hazards(logits), axis=1)),
        }

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        return self.predict(tf.zeros([tf.shape(targets)[0], self.outputs]))

    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        rows = tf.concat([targets, prediction["risk"][:, None], prediction["survival"]], axis=1)
        nats = tf.reduce_sum(self._log_loss(targets, prediction["survival"]))
        return {"examples": tf.shape(targets)[0], "nats": nats, RANKED: rows, **self._sums(rows)}

    def _log_loss(self, targets: tf.Tensor, survival: tf.Tensor) -> tf.Tensor:
        """Takes the chance of an event's interval, or else of lasting as long as the row did."""
        targets, survival = tf.cast(targets, tf.float64), tf.cast(survival, tf.float64)
        before = tf.pad(survival[:, :-1], [(0, 0), (1, 0)], constant_values=1)
        steps = tf.maximum(targets[:, :1] / self.step, EPSILON) - np.arange(float(self.outputs))
        is_inside = tf.cast((steps > 0) & (steps <= 1), tf.float64)
        ratios = tf.math.divide_no_nan(survival, before)
        lasting = tf.reduce_prod(ratios ** tf.clip_by_value(steps, 0, 1), axis=1)
        ending = tf.reduce_sum(is_inside * (before - survival), axis=1)
        chance = tf.where(targets[:, 1] * tf.reduce_sum(is_inside, axis=1) > 0, ending, lasting)
        return -tf.math.log(tf.maximum(chance, EPSILON))

    def _sums(self, rows: tf.Tensor) -> MetricState:
        """Compares these rows with each other. Real sites add up the results of their clients."""
        rows = tf.cast(rows, tf.float64)
        followed = censoring.FollowUp(rows[:, 0], rows[:, 1])
        concordant, comparable = followed.pairs(rows[:, 2])
        curves, size = rows[:, 3:], tf.cast(tf.shape(rows)[0], tf.float64)
        brier, is_reached = (
            followed.integrated_brier(curves, self.times),
            followed.reach(self.times),
        )
        has_brier = ~tf.math.is_nan(brier)
        # More digits would spell out how many were at risk at each event.
        observed = tf.round(followed.survival(self.times) * 1000) / 1000
        return {
            "concordant": concordant,
            "comparable": comparable,
            "brier": tf.where(has_brier, brier * size, tf.zeros_like(size)),
            "brier_rows": tf.cast(has_brier, tf.float64) * size,
            "curve_rows": is_reached * size,
            "predicted": is_reached * tf.reduce_sum(curves, axis=0),
            "observed": is_reached * size * observed,
        }

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        """Follows scikit-survival. Without the rows, which stay at real sites, pairs and censoring
        are those within each client."""
        sums = state if state[RANKED].shape[0] == 0 else self._sums(state[RANKED])
        return {
            "concordance": tf.divide(sums["concordant"], sums["comparable"]),
            "integrated_brier": tf.divide(sums["brier"], sums["brier_rows"]),
            "log_loss": tf.divide(state["nats"], tf.cast(state["examples"], tf.float64)),
            **{key: tf.divide(sums[name], sums["curve_rows"]) for name, key in _CURVES.items()},
        }

    def answers(self, targets: tf.Tensor, prediction: Prediction) -> tuple[tf.Tensor, tf.Tensor]:
        return targets, prediction["risk"]

    def summed_apart(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        return (targets[:, 1] == event for event in (0, 1))

    def blurred(self, targets: np.ndarray, people: np.ndarray) -> np.ndarray:
        """An update shows how many events, and how much follow-up, each interval has. So each time
        becomes the mean of five people's or more, whose times are near and ended alike."""
        blurred = targets.copy()
        for rows in map(np.flatnonzero, self.summed_apart(targets)):
            rows = rows[np.argsort(targets[rows, 0], kind="stable")]
            if count_people(people[rows]) >= MIN_PEOPLE:
                blurred[rows, 0] = np.repeat(*runs_of_people(targets[rows, 0], people[rows]))
            else:
                blurred[rows, 0] = targets[:, 0].mean()
        return blurred

    def rows_by_output(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, :1] > self.times

    def withheld(self, targets: np.ndarray, people: np.ndarray) -> Withheld:
        """Shows a time only if enough people are still at risk, and if neither the events since the
        last time that is shown nor the later ones are few."""
        times, events = targets[:, 0], targets[:, 1] == 1
        if are_few(people_behind(events[:, None], people)).any():
            return Withheld(np.ones(self.outputs, bool), [*self.metrics])
        hidden, shown = np.ones(self.outputs, bool), -1.0
        for number, end in enumerate(self.times):
            is_later = times > end
            cells = np.c_[is_later, events & is_later, events & ~is_later & (times > shown)]
            counts = people_behind(cells, people)
            if counts[0] and not are_few(counts).any():
                hidden[number], shown = False, end
        return Withheld(hidden)

    def missing_outputs(self, offered: Sequence[str]) -> str | None:
        return None  # `measure_export` reads a curve at any times

    def measure_export(
        self, targets: tf.Tensor, output: Prediction, offered: Sequence[str]
    ) -> MetricState:
        """Reads the export's curve at this task's times. In each interval it is exponential."""
        steps, count = self.times / float(offered[0]), len(offered)
        exposure = np.clip(
            steps - np.arange(count)[:, None], 0, np.c_[[1] * (count - 1) + [np.inf]]
        )
        logs = tf.math.log(tf.maximum(output["survival"], 1e-30))
        by_interval = logs - tf.pad(logs[:, :-1], [(0, 0), (1, 0)])
        survival = tf.exp(by_interval @ np.float32(exposure))
        return self.measure(targets, {"risk": output["risk"], "survival": survival})

    def prediction_columns(self, output: Columns) -> Columns:
        return {
            "risk": output["risk"],
            **columns_by_name("survival", output["survival"], self.names),
        }

    def describe_prediction(self, label: str, names: str) -> str:
        time, event = self.target_columns
        return f"the risk of {event}, and the chance of being without it at these {time}s: {names}"

    def pictures(
        self, scores: Mapping[str, Any], sample: Sample | None, new_axes: NewAxes
    ) -> Iterator[tuple[Any, str]]:
        legend = "Lines are predicted, and dots are observed (Kaplan-Meier)."
        curves = [np.array([*scores.get(key, {}).values()], float) for key in _CURVES.values()]
        if np.isfinite(curves).any():
            axes = self._draw(new_axes("Survival"), {"all rows": curves})
            yield axes, f"Survival of the test rows. {legend}"
        if sample and len(risks := sample.prediction["risk"]) >= 10 * len(_RISK_GROUPS):
            thirds = np.array_split(np.argsort(risks, kind="stable"), len(_RISK_GROUPS))
            groups = {
                name: [
                    sample.prediction["survival"][rows].mean(axis=0),
                    censoring.kaplan_meier(sample.targets[rows], self.times),
                ]
                for name, rows in zip(_RISK_GROUPS, thirds, strict=True)
            }
            axes = self._draw(new_axes("Survival by predicted risk"), groups)
            yield axes, f"Survival of {len(risks):,} rows {sample.where}. {legend}"

    def _draw(self, axes: Any, groups: Mapping[str, Sequence[np.ndarray]]) -> Any:
        for name, (predicted, observed) in groups.items():
            is_known = np.r_[True, np.isfinite(observed)]
            times = np.r_[0, self.times][is_known]
            (line,) = axes.plot(times, np.r_[1, predicted][is_known], label=name)
            axes.plot(times, np.r_[1, observed][is_known], ".", color=line.get_color())
        axes.set(xlabel=self.target_columns[0], ylabel="share without an event", ylim=(0, 1.02))
        axes.legend(loc="lower left")
        return axes


def _round_number(number: float) -> float:
    power = 10.0 ** math.floor(math.log10(number))
    nearest = min(_ROUND_STEPS, key=lambda step: abs(math.log(step * power / number)))
    return float(f"{nearest * power:.2g}")
