import pytest

from keras_models.base.errors import InputError
from pipelines.training.config import parse_training_options

PAPER = {"method": "ddome", "preset": "paper"}


def test_a_preset_sets_options_of_every_class_and_flags_override_it():
    _, _, local, options = parse_training_options({**PAPER, "top_k": 1})
    assert (local.learning_rate, local.momentum) == (0.01, 0.9)
    assert (options.expert_start, options.gate_learning_rate, options.top_k) == ("random", 0.001, 1)


def test_another_optimizer_drops_the_presets_rate_and_momentum():
    local = parse_training_options({**PAPER, "optimizer": "adam"})[2]
    assert (local.learning_rate, local.momentum) == (0.001, 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [({"preset": "papre"}, "Did you mean 'paper'"), ({"method": "fedavg"}, "has no presets")],
)
def test_an_unknown_preset_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        parse_training_options({**PAPER, **given})


@pytest.mark.parametrize(
    ("method", "name", "published"),
    [("takfl", "self_weight", 0.01), ("lss", "affinity", 3), ("pfedmoe", "gate_start", 0.5)],
)
def test_the_other_three_methods_have_their_published_form(method, name, published):
    options = parse_training_options({**PAPER, "method": method})[3]
    assert getattr(options, name) == published
    assert getattr(parse_training_options({"method": method})[3], name) != published
