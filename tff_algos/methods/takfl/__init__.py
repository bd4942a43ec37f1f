"""TAKFL: Morafah et al. 2024, "Towards Diverse Device Heterogeneous Federated Learning via Task
Arithmetic Knowledge Integration", arXiv:2409.18461.

Each device prototype trains a model of its own size. The server distils every prototype into every
other, and merges the task vectors. Start reading at `process.py`.
"""
