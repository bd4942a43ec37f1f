"""Writes reference.md from the commands and their options: python docs/make_reference.py"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from keras_models.base.options import Options
from pipelines.cli.commands import COMMANDS
from pipelines.cli.parser import placeholder, shown_default
from pipelines.options.registry import METHODS, load_method
from pipelines.reports.documents import markdown_table

PAGE = Path(__file__).with_name("reference.md")


def table(rows: list[list[str]]) -> list[str]:
    cells = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    return [*markdown_table(["argument", "default", "meaning"], cells), ""] if rows else []


def rows_of(options: type[Options]) -> list[list[str]]:
    return [
        [
            f"`{f'--{field.name} {placeholder(field)}'.strip()}`",
            shown_default(field),
            field.metadata["help"],
        ]
        for field in dataclasses.fields(options)
    ]


def lines() -> Iterator[str]:
    yield from ("# Reference", "", "`docs/make_reference.py` makes this page from the options.", "")
    listed: dict[type[Options], str] = {}
    for name, command in COMMANDS.items():
        rows = [
            [f"`{word if word.startswith('-') else word.upper()}`", "", argument["help"]]
            for word, argument in command.arguments.items()
        ]
        earlier = {listed[options] for options in command.options if options in listed}
        for options in command.options:
            if listed.setdefault(options, name) == name:
                rows += rows_of(options)
        also = [f"It also takes the options of [{other}](#{other})." for other in sorted(earlier)]
        yield from (f"## {name}", "", " ".join([command.help, *also]), "", *table(rows))
    for name in METHODS:
        method = load_method(name)
        changed = ", ".join(f"`--{option} {value}`" for option, value in method.defaults.items())
        if (rows := rows_of(method.options_class)) or changed:
            note = [f"It changes these defaults: {changed}.", ""] if changed else []
            yield from (f"## --method {name}", "", *note, *table(rows))


if __name__ == "__main__":
    PAGE.write_text("\n".join(lines()))
