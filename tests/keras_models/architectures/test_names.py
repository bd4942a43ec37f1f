import pytest

from keras_models.architectures.names import Name, larger_models, smaller_models
from keras_models.base.errors import InputError
from tff_algos.options.distillation import Prototype


def test_a_name_is_a_base_and_its_changes():
    assert Name.parse("resnet8-16+gn+64px") == Name("built_in", "resnet8", (16,), True, side=64)
    assert Name.parse("hf:a/b@v1+lora4") == Name("pretrained", "hf:a/b@v1", frozen=True, lora=4)
    assert Name.parse("as-is:c++/m.keras") == Name("file", "c++/m.keras")
    assert Name.parse("my.models:net") == Name("function", "my.models:net")
    assert Prototype.parse("big=hf:a/b+lora:0.3:0.5") == ("big", "hf:a/b+lora", 0.3, 0.5)
    assert Prototype.parse("my.models:net:2") == ("my.models:net", "my.models:net", 2, None)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("resnet-18", "Did you mean 'resnet18'"),
        ("ResNet34", "Did you mean 'resnet34'"),
        ("bert-tin", "Did you mean 'bert-tiny'"),
        ("mobilenet", "Did you mean 'mobilenetv2'"),
        ("bert-tiny+lroa", "Did you mean 'lora'"),
        ("cnn+lora", "for pretrained models"),
        ("vit+gn", "for resnet"),
        ("vit-6", "as in vit-6-192"),
        ("mlp-0", "as in mlp-200"),
        ("bert-128-2", "up to 48 deep"),
    ],
)
def test_a_mistaken_name_gets_advice(name, advice):
    with pytest.raises(InputError, match=advice):
        Name.parse(name)


def test_other_sizes_keep_the_changes():
    assert smaller_models("resnet18+gn") == ["resnet8+gn", "resnet14+gn", "resnet18+gn"]
    assert smaller_models("bert") == ["bert-2-32", "bert-2-64", "bert"]
    assert larger_models("bag-8-10")[:2] == ["bag-8-40", "bag-4-40"]
    assert larger_models("vit") == ["vit"]
