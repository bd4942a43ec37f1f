"""Prints the list of `fedweave models`."""

from typing import Any

from pipelines.reports.document.terminal import say, table


def show_models(catalog: dict[str, Any]) -> None:
    def cells(model: dict[str, Any]) -> list[str]:
        size = f"{model['parameters'] / 1e6:.2f}M"
        return [model["name"], model["takes"], model["in_full"], size]

    header = ["name", "input", "full name", "parameters"]
    say(f"Built-in models, sized for {catalog['sized_for']}:")
    table(header, map(cells, catalog["built_in"]), left=3)
    if catalog["pretrained"]:
        say("Pretrained models, downloaded at first use. Sizes leave out the head:")
        table(header, map(cells, catalog["pretrained"]), left=3)
    say(
        "Others:   hf:ORG/NAME or ./FOLDER (a ResNet, ViT, BERT or GPT-2), FILE.keras,",
        "          MODULE:FUNCTION",
        "Changes:  mlp-64-32 (other sizes), resnet18+gn (group norm), vit-base+frozen,",
        "          bert-tiny+lora (or +lora4, by rank), dinov2-small+56px (resizes images)",
    )
