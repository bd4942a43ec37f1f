"""What is printed of the list of models."""

from typing import Any

from pipelines.reports.text.terminal import say, table


def show_models(found: dict[str, Any]) -> None:
    def cells(model: dict[str, Any]) -> list[str]:
        return [
            model["name"],
            model["takes"],
            model["in_full"],
            f"{model['parameters'] / 1e6:.2f}M",
        ]

    header = ["name", "takes", "in full", "size"]
    say(f"Built in, with their parameters for {found['sized_for']}:")
    table(header, map(cells, found["built_in"]), left=3)
    if found["pretrained"]:
        say("Pretrained, downloaded at first use, and counted without a head:")
        table(header, map(cells, found["pretrained"]), left=3)
    say(
        "Others:   hf:ORG/NAME or ./FOLDER (a ResNet, ViT, BERT or GPT-2), FILE.keras,",
        "          MODULE:FUNCTION",
        "Changes:  mlp-64-32 (other sizes), resnet18+gn (group norm), vit-base+frozen,",
        "          bert-tiny+lora (or +lora4, by rank), dinov2-small+56px (resizes images)",
    )
