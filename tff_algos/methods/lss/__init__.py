"""Local Superior Soups: Chen et al. 2024, "Local Superior Soups: A Catalyst for Model Merging in
Cross-Silo Federated Learning", arXiv:2410.23660.

Each client grows a pool of models around the broadcast one, and returns their mean. The server
averages as in FedAvg. Start reading at `client.py`.
"""
