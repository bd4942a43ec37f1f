"""What a private run may know of its dataset, how much noise it adds, and what it may score.

docs/privacy.md states the guarantee, and `runs/ledger.py` keeps the account.
"""
