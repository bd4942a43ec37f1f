from pipelines.reports.documents import (
    Answer,
    Bullet,
    Code,
    Document,
    Section,
    Table,
    print_document,
    to_html,
    to_latex,
    to_markdown,
)


def document(name):
    table = Table(["client", "score"], [[name, "1"]])
    sections = [Section("Scores", [table, Bullet(name), Bullet("b")])]
    return Document("Run", [Answer("Worst", name, "Sorry."), Code("fedweave export")], sections)


def test_markdown_has_every_block_and_keeps_names_as_text():
    name = r"a\|\<b\>\*c\* http\://d"
    assert to_markdown(document("a|<b>*c*\nhttp://d")).split("\n\n") == [
        "# Run",
        f"Worst: {name}. Sorry.",
        "    fedweave export",
        "## Scores",
        f"| client | score |\n| --- | --- |\n| {name} | 1 |",
        f"- {name}\n- b\n",
    ]


def test_latex_and_html_keep_names_as_text():
    latex = to_latex(document(r"[5%] & \x_y"))
    assert latex.count(r"{[}5\%{]} \& \textbackslash{}x\_y") == 3 and "{tabular}{lr}" in latex
    page = to_html(document("<b>{}"))
    assert page.count("&lt;b&gt;{}") == 3 and "<b>" not in page and page.count("<ul>") == 1


def test_a_terminal_gets_the_summary_last_and_no_control_code(capsys):
    print_document(document("\x1b[2J"))
    printed = capsys.readouterr().out
    assert printed.count(r"\x1b[2J") == 3 and "\x1b[2J" not in printed
    assert printed.startswith("Scores") and printed.endswith("Sorry.\n  fedweave export\n")
