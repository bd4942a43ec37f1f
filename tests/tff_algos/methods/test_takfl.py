import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tree
from scipy.special import log_softmax, rel_entr, softmax

from keras_models.base.errors import InputError
from support import models
from support.adam import adam
from support.handles import Store, handles
from tff_algos import LocalOptions, TakflOptions, build_fedavg, build_takfl, runtime
from tff_algos.baselines.feddf import FedDfProcess, FedEtOptions, FedEtProcess
from tff_algos.client.context import RoundConfig
from tff_algos.options.distillation import TeacherOptions
from tff_algos.runtime import backend
from tff_algos.runtime.engine import interpreter

MODELS = {"small": lambda: models.tiny(1, hidden=3), "large": models.tiny}
DATA = {
    "small": [models.rows(6, 0), models.rows(3, 1), models.rows(0, 0)],
    "large": [models.rows(8, 2)],
}
PUBLIC, LOCAL, RATE = models.rows(20, 3)[0], LocalOptions(learning_rate=0.5), 0.02

TWO_STEPS = {"distill_learning_rate": RATE, "distill_epochs": 2, "distill_scale": "full"}


def one_round(process):
    cohorts = {
        name: [process.client(rows, id=number) for number, rows in enumerate(DATA[name])]
        for name in process.networks
    }
    return process.next(process.initialize(), cohorts)


def takfl(model_fns=MODELS, **options):
    options = TakflOptions(**{**TWO_STEPS, **options})
    return build_takfl(model_fns, PUBLIC, models.rows(30, 4), options=options, local=LOCAL)


def feddf(model_fns=MODELS, classes=(FedDfProcess, TeacherOptions), **options):
    process_class, options_class = classes
    built = {name: model_fn() for name, model_fn in model_fns.items()}
    options = options_class(**TWO_STEPS, **options)
    return process_class(built, PUBLIC, None, options, RoundConfig(LOCAL, 0))


def client_models(name):
    start = MODELS[name]().get_weights()

    def trained(x, y):
        slopes = models.gradient(lambda w: models.cross_entropy(y, models.logits(w, x)), start)
        return [w - 0.5 * slope for w, slope in zip(start, slopes, strict=True)]

    return [trained(x, y) for x, y in DATA[name] if len(y)]


def average(name):
    sizes = [len(y) for _, y in DATA[name] if len(y)]
    return tree.map_structure(lambda *arrays: np.average(arrays, 0, sizes), *client_models(name))


def distilled(name, teacher_logits, self_weight, self_temperature=20):
    """The prototype's average, after two steps of Adam on TAKFL's loss."""
    start = average(name)

    def divergence(target, logits, temperature):
        return (
            temperature**2
            * rel_entr(softmax(target / temperature, 1), softmax(logits / temperature, 1))
            .sum(1)
            .mean()
        )

    def loss(weights):
        logits = models.logits(weights, PUBLIC)
        return divergence(teacher_logits, logits, 3) + self_weight * divergence(
            models.logits(start, PUBLIC), logits, self_temperature
        )

    return adam(loss, start, 2, RATE)


def teacher(*names):
    return np.mean(
        [models.logits(model, PUBLIC) for name in names for model in client_models(name)], 0
    )


def test_a_round_agrees_with_numpy_and_a_one_hot_lambda_gives_that_distilled_model():
    output = one_round(takfl(lambdas=[[1, 3], [1, 0]], self_weight=5))
    from_each = [distilled("small", teacher(name), 5) for name in MODELS]
    expected = [0.25 * a + 0.75 * b for a, b in zip(*from_each, strict=True)]
    models.assert_close(output.state.model["small"].trainable, expected, 2e-4)
    models.assert_close(
        output.state.model["large"].trainable, distilled("large", teacher("small"), 5), 2e-4
    )
    assert output.metrics["lambda_small_large"] == 0.75
    assert output.metrics["bytes_up"] == 4 * (
        3 * MODELS["small"]().count_params() + MODELS["large"]().count_params()
    )


def test_self_temperature_softens_only_the_students_own_predictions():
    only = {"small": MODELS["small"]}
    output = one_round(takfl(only, lambdas=[1], self_weight=5, self_temperature=0.3))
    expected, usual = (distilled("small", teacher("small"), 5, heat) for heat in (0.3, 20))
    models.assert_close(output.state.model["small"].trainable, expected, 2e-4)
    assert np.abs(expected[0] - usual[0]).max() > 2e-3


def test_fedet_pulls_towards_the_dissenting_teachers_by_dissent_weight():
    everyone = [model for name in MODELS for model in client_models(name)]
    soft = softmax(np.stack([models.logits(model, PUBLIC) for model in everyone], 1), 2)
    confidence = soft.var(2)
    votes = np.einsum("rt,rtc->rc", confidence, soft).argmax(1)
    dissent = np.einsum("rt,rtc->rc", confidence * (soft.argmax(2) != votes[:, None]), soft)
    dissent /= np.maximum(dissent.sum(1, keepdims=True), 1e-30)

    def trained(weight):
        def loss(weights):
            logits = models.logits(weights, PUBLIC)
            pull = -(dissent * log_softmax(logits, 1)).sum(1).mean()  # the KL, but for a constant
            return models.cross_entropy(votes, logits) + weight * pull

        return adam(loss, average("large"), 2, RATE)

    output = one_round(feddf(classes=(FedEtProcess, FedEtOptions), dissent_weight=2))
    models.assert_close(output.state.model["large"].trainable, trained(2), 2e-4)
    assert np.abs(trained(2)[0] - trained(0.05)[0]).max() > 2e-3


def test_feddf_weighs_clients_alike_or_prototypes_by_lambda():
    expected = distilled("large", teacher("small", "large"), 0)
    models.assert_close(one_round(feddf()).state.model["large"].trainable, expected, 2e-4)
    expected = distilled("large", 0.2 * teacher("small") + 0.8 * teacher("large"), 0)
    models.assert_close(
        one_round(feddf(lambdas=[1, 4])).state.model["large"].trainable, expected, 2e-4
    )


def test_the_searched_scale_is_the_best_on_the_validation_rows():
    options = {"lambdas": [1, 1], "distill_learning_rate": 2}
    averaged, full = (one_round(takfl(distill_epochs=n, **options)).state.model for n in (0, 2))
    output, (x, y) = one_round(takfl(distill_scale="search", **options)), models.rows(30, 4)

    def scaled(name, scale):
        pairs = zip(averaged[name].trainable, full[name].trainable, strict=True)
        return [before + scale * (after - before) for before, after in pairs]

    def errors_and_loss(weights):
        logits = models.logits(weights, x)
        return np.sum(logits.argmax(axis=1) != y), models.cross_entropy(y, logits)

    for name in MODELS:
        best = min((1, 0.5, 0.25, 0), key=lambda scale: errors_and_loss(scaled(name, scale)))
        assert output.metrics[f"scale_{name}"] == best
        models.assert_close(output.state.model[name].trainable, scaled(name, best))
    assert min(output.metrics[f"scale_{name}"] for name in MODELS) < 1


def test_a_script_searches_by_default_and_without_validation_rows_is_told_what_it_gets(caplog):
    only = {"small": MODELS["small"]}
    assert "scale_small" in one_round(build_takfl(only, PUBLIC, models.rows(30, 4))).metrics
    with caplog.at_level("INFO", "fedweave"):
        process = build_takfl(only, PUBLIC)
    assert "kept in full" in caplog.text and "AdaMerging learns it" in caplog.text
    assert (process.options.distill_scale, process.options.lambdas) == ("full", ("adamerging",))
    assert "scale_small" not in one_round(process).metrics


@pytest.mark.parametrize("rule", ["mean", "aekd", "amtml"])
def test_one_prototype_without_self_regularisation_is_feddf(rule):
    only, options = {"small": MODELS["small"]}, {"distill_batch_size": 8, "teachers": rule}
    ours = one_round(takfl(only, self_weight=0, lambdas=[1], **options)).state
    models.assert_close(ours, one_round(feddf(only, **options)).state)
    assert (
        np.abs(ours.model["small"].trainable[0] - MODELS["small"]().get_weights()[0]).max() > 0.01
    )


def test_no_distillation_is_fedavg_per_prototype():
    state = one_round(
        build_takfl(MODELS, None, options=TakflOptions(distill_epochs=0), local=LOCAL)
    ).state
    for name, model_fn in MODELS.items():
        alone = build_fedavg(model_fn, local=LOCAL)
        cohort = [alone.client(rows, id=number) for number, rows in enumerate(DATA[name])]
        models.assert_same(state.model[name], alone.next(alone.initialize(), cohort).state.model)


@pytest.mark.parametrize("lambdas", ["search", "adamerging_layers"])
def test_statistics_merge_only_as_a_convex_combination(lambdas):
    normalised = {
        name: lambda: models.tiny(extra=[keras.layers.BatchNormalization(momentum=0.01)])
        for name in MODELS
    }
    process = takfl(
        normalised, rule="dare", drop_rate=0.9, lambdas=lambdas, distill_learning_rate=0
    )
    output = one_round(process)
    assert output.metrics["lambda_large_small"] + output.metrics[
        "lambda_large_large"
    ] == pytest.approx(1)
    merged = output.state.model["large"]
    features = models.hidden(merged.trainable, PUBLIC)  # every job ends with the public data's
    models.assert_close(merged.statistics, (features.mean(0), features.var(0)), 1e-3)


def test_each_client_model_meets_the_public_data_once_a_round(monkeypatch):
    process, calls, call = takfl(), [], interpreter.Graph.__call__
    logits_type = tff.TensorType(np.float32, [None, None, models.CLASSES])

    def counted(graph, argument):
        result = call(graph, argument)
        calls.append(result.shape[1] if graph._result == logits_type else 0)
        return result

    monkeypatch.setattr(interpreter.Graph, "__call__", counted)
    one_round(process)
    assert sum(calls) == 3 + 2  # the clients with rows, and each prototype's average


def test_only_the_prototypes_cohorts_are_placed_at_clients_and_a_missing_one_teaches_nothing(
    monkeypatch,
):
    process, calls, run_pass = takfl(), [], backend.Threads.run_pass
    monkeypatch.setattr(
        backend.Threads, "run_pass", lambda *args: calls.append(args[1]) or run_pass(*args)
    )
    expected = one_round(process).state
    assert [call.cohort_size for call in calls] == [3, 1]
    assert not any(leaf is process.public for call in calls for leaf in tree.flatten(call.argument))
    cohorts = {
        name: [process.client(rows, id=number) for number, rows in enumerate(DATA[name])]
        for name in DATA
    }
    cohorts["large"] += handles(1)
    with runtime.serving(Store(unavailable={0}), None):
        models.assert_same(process.next(process.initialize(), cohorts).state, expected)


def test_two_devices_give_the_one_device_result():
    mirrored = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    # The large prototype is its own only teacher, and Adam would magnify that job's rounding.
    options = TakflOptions(lambdas=[1, 2, 1, 0], distill_epochs=1, distill_batch_size=9)
    processes = [
        build_takfl(MODELS, PUBLIC, options=options, local=LOCAL, strategy=strategy)
        for strategy in (None, mirrored)
    ]
    models.assert_close(*(one_round(process).state for process in processes), 1e-4)


def test_what_cannot_work_is_refused_before_training():
    with pytest.raises(InputError, match="same input shape and classes"):
        takfl(
            {**MODELS, "odd": lambda: keras.Sequential([keras.Input([4]), keras.layers.Dense(9)])}
        )
    with pytest.raises(InputError, match="public rows"):
        build_takfl(MODELS, None)
    process = takfl(distill_epochs=0)
    with pytest.raises(InputError, match="'large' has no client"):
        process.next(process.initialize(), {"small": [process.client(DATA["small"][0], id=0)]})
