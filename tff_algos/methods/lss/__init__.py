"""Local Superior Soups. `method.py` has the method, and `builders.py` offers it to scripts."""
