import pytest

from keras_models.base.errors import InputError
from pipelines.training.config import parse_training_options

PAPER = {"method": "ddome", "preset": "paper"}


def test_a_preset_sets_options_of_every_class_and_flags_override_it():
    _, _, local, own = parse_training_options({**PAPER, "top_k": 1})
    assert (local.learning_rate, local.momentum) == (0.01, 0.9)
    assert (own.expert_start, own.gate_learning_rate, own.top_k) == ("random", 0.001, 1)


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
