"""The workload on pfl with PyTorch: in one process with a thread a core, or a process a core.

It uses a GPU if there is one. The flags are for `gpu_race.py`.
"""

import argparse
import functools
import itertools
import os
import subprocess
import sys

from workloads import BATCH, CORES, RATE, WORKLOADS, Turns, check_device, load

parser = argparse.ArgumentParser(description=__doc__)
for word in ("how", "name", "path"):
    parser.add_argument(word)
parser.add_argument("--processes", type=int, default=CORES)
parser.add_argument("--precision", choices=("float32", "tf32"), default="float32")
parser.add_argument("--compile", action="store_true", help="with torch.compile and CUDA graphs")
parser.add_argument("--channels_first", action="store_true")
given = parser.parse_args()
how, name, path = given.how, given.name, given.path
if how == "processes" and "RANK" not in os.environ:  # as torchrun would
    os.environ |= {"TORCHELASTIC_RUN_ID": "race", "WORLD_SIZE": str(given.processes), "RANK": "0"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29517", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["LOCAL_RANK"] = "0"  # they share any GPU
    for rank in range(1, given.processes):
        subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "RANK": str(rank)})


def main() -> None:
    import torch
    import torch_models

    # On a GPU pfl asks for NCCL, which refuses processes that share one.
    join = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend: join("gloo")

    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.internal.ops.pytorch_ops import get_default_device
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    torch.set_num_threads(CORES if how == "threads" else 1)
    work, (clients, test) = WORKLOADS[name], load(name, path)
    device, module = get_default_device(), torch_models.build(work.model, test[0][0].size)
    on_gpu, tensors = device.type == "cuda", [*map(torch_models.as_tensors, clients)]
    check_device("pfl", on_gpu)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = given.precision == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = given.precision == "tf32"
    if given.channels_first:
        module.to(memory_format=torch.contiguous_format)
        tensors = [(x.clone(memory_format=torch.contiguous_format), y) for x, y in tensors]
    datasets = [Dataset((x.to(device), y.to(device))) for x, y in tensors]
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
    if given.compile:  # pfl's `use_torch_compile` would leave `loss` as it is
        module.loss = torch.compile(module.loss, mode="reduce-overhead")
    module.metrics = lambda *_: {}
    sgd = functools.partial(torch.optim.SGD, fused=True) if on_gpu else torch.optim.SGD
    model = PyTorchModel(module, sgd, torch.optim.SGD(module.parameters(), 1.0))
    turns = Turns() if os.environ.get("RANK", "0") == "0" else None

    def wait() -> bool:
        if on_gpu:
            torch.cuda.synchronize()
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
