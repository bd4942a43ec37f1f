"""pFedMoE: Yi et al. 2024, "pFedMoE: Data-Level Personalization with Mixture of Experts for
Model-Heterogeneous Personalized Federated Learning", arXiv:2402.01350.

Each client keeps a private model of its own architecture, and all share one small extractor. The
model is `keras_models/personalized/mixture.py`, and the round is in `templates/personalized/`.
"""
