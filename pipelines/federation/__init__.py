"""How a command reaches real sites, and agrees on a dataset with them. See docs/sites.md."""
