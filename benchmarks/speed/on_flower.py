"""The workload on Flower's simulation with PyTorch, on a Ray actor for each core.

It uses `start_simulation`, which hands work to the actors directly. `run_simulation` polls.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import flwr
import torch
import torch_models
from workloads import CORES, WORKLOADS, Turns, load


@functools.cache
def on_actor(name: str, path: str) -> Any:
    torch.set_num_threads(1)
    clients = [*map(torch_models.as_tensors, load(name, path)[0])]
    return torch_models.build(WORKLOADS[name].model, clients[0][0][0].numel()), clients


def get_weights(model: Any) -> list[Any]:
    return [tensor.detach().numpy() for tensor in model.parameters()]


@torch.no_grad()
def set_weights(model: Any, arrays: list[Any]) -> Any:
    for tensor, array in zip(model.parameters(), arrays, strict=True):
        tensor.copy_(torch.from_numpy(array))
    return model


class Client(flwr.client.NumPyClient):
    def __init__(self, name: str, path: str, number: int) -> None:
        self.model, clients = on_actor(name, path)
        self.rows = clients[number]

    def fit(self, parameters: list[Any], config: Any) -> Any:
        torch_models.train(set_weights(self.model, parameters), *self.rows)
        return get_weights(self.model), len(self.rows[1]), {}


def client_for(name: str, path: str, context: Any) -> Any:
    return Client(name, path, int(context.node_config["partition-id"])).to_client()


def main(name: str, path: str) -> None:
    work, test, turns = WORKLOADS[name], load(name, path)[1], Turns()
    model = torch_models.build(work.model, test[0][0].size)

    def wait(_: int, arrays: list[Any], __: Any) -> None:
        turns.between_rounds(lambda: torch_models.accuracy(set_weights(model, arrays), test))

    def client_fn(context: flwr.common.Context) -> Any:
        return client_for(name, path, context)

    on_actors = {"env_vars": {"PYTHONPATH": str(Path(__file__).parent)}}
    flwr.simulation.start_simulation(
        client_fn=client_fn,
        num_clients=work.clients,
        config=flwr.server.ServerConfig(num_rounds=10**6),
        strategy=flwr.server.strategy.FedAvg(
            fraction_evaluate=0,
            min_fit_clients=work.clients,
            initial_parameters=flwr.common.ndarrays_to_parameters(get_weights(model)),
            evaluate_fn=wait,
        ),
        client_resources={"num_cpus": 1},
        ray_init_args={"num_cpus": CORES, "include_dashboard": False, "runtime_env": on_actors},
    )


if __name__ == "__main__":
    import on_flower  # by name, so that the actors import it too, and keep its cache

    on_flower.main(*sys.argv[1:])
