"""What the paper lacks: experts of several architectures, groups of experts, caches at the clients,
differential privacy, and runs that continue an earlier one.

Each class here extends the class of the same role in the folder above. Start at `method.py`.
"""
