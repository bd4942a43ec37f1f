"""The model of a report, and its renderers: terminal, Markdown, LaTeX and HTML."""
