"""The workload on pfl with PyTorch: in one process with a thread a core, or a process a core."""

import itertools
import os
import subprocess
import sys

from workloads import BATCH, CORES, RATE, WORKLOADS, Turns, load

how, name, path = sys.argv[1:]
if how == "processes" and "RANK" not in os.environ:  # as torchrun would
    os.environ |= {"TORCHELASTIC_RUN_ID": "race", "WORLD_SIZE": str(CORES), "RANK": "0"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29517", "GLOO_SOCKET_IFNAME": "lo"}
    for rank in range(1, CORES):
        subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "RANK": str(rank)})


def main() -> None:
    import torch
    import torch_models
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    torch.set_num_threads(CORES if how == "threads" else 1)
    work, (clients, test) = WORKLOADS[name], load(name, path)
    datasets = [Dataset(torch_models.as_tensors(rows)) for rows in clients]
    module = torch_models.build(work.model, test[0][0].size)
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
    module.metrics = lambda *_: {}
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0))
    turns = Turns() if os.environ.get("RANK", "0") == "0" else None

    def wait() -> bool:
        go_on = not turns or turns.between_rounds(lambda: torch_models.accuracy(module, test))
        if how == "processes":
            torch.distributed.barrier()  # or the others would start early
        return go_on

    class TakeTurns(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            return not wait(), Metrics()

    everyone = FederatedDataset(datasets.__getitem__, itertools.cycle(range(work.clients)).__next__)
    algorithm = FederatedAveraging()
    wait()
    algorithm.run(
        NNAlgorithmParams(10**6, 10**6, train_cohort_size=work.clients, val_cohort_size=0),
        SimulatedBackend(everyone, None),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=BATCH),
        NNEvalHyperParams(local_batch_size=None),
        [TakeTurns()],
        send_metrics_to_platform=False,
    )


main()
