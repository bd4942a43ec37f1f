"""DDOME: dynamic decentralized orchestration of a mixture of experts (Farhat, Dun et al.; an
earlier version is "FedJETs", arXiv:2306.08586).

The server keeps M experts, and sends each client only the K that a gate picks for it. Start reading
at `round.py`, which calls `client.py`. What the paper lacks is in `extensions/`.
"""
