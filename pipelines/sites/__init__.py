"""The processes of a real federation: its coordinator and its sites. See docs/sites.md."""
