"""What Opacus reaches at ε = 4 on the pooled rows of the tables that person_privacy.py has cut.

    python benchmarks/opacus_reference.py CUT

It needs torch, opacus and pandas, and shares no code with fedweave. The model is fedweave's `mlp`.
It trains on all the sites' rows, pays nothing for exact preprocessing, and is tuned for each table
on the validation rows, which ε does not cover either.
"""

import statistics
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from opacus import PrivacyEngine

EPSILON, DELTA, SEEDS, HIDDEN = 4.0, 1e-5, 5, 200
Rows = tuple[torch.Tensor, torch.Tensor]


class Settings(NamedTuple):
    length: float = 1.0  # the rate times the clip, over 1 - momentum
    clip: float = 2.0
    batches: int = 4  # in an epoch
    epochs: int = 50
    momentum: float = 0.0
    decays: bool = True


def read(folder: Path) -> list[Rows]:
    """Returns the training, validation and test rows, encoded as fedweave encodes a table."""
    parts = {name: pd.read_csv(folder / f"{name}.csv") for name in ("sites", "validation", "test")}
    table = pd.concat(parts).drop(columns="site")
    y = pd.Series(pd.factorize(table.pop("label"))[0], table.index)
    numbers = table.select_dtypes("number")
    standard = (numbers - numbers.loc["sites"].mean()) / numbers.loc["sites"].std()
    missing = numbers.isna().loc[:, numbers.loc["sites"].isna().any()]
    kinds = [pd.get_dummies(table[name]) for name in table if name not in numbers]
    x = pd.concat([standard.clip(-10, 10).fillna(0), missing, *kinds], axis=1).astype(np.float32)
    return [(torch.tensor(x.loc[name].values), torch.tensor(y.loc[name].values)) for name in parts]


def accuracy(training: Rows, judged: Rows, settings: Settings, seed: int = 0) -> float:
    torch.manual_seed(seed)
    x, y = training
    layers = torch.nn.Linear(x.shape[1], HIDDEN), torch.nn.Linear(HIDDEN, int(y.max()) + 1)
    for layer in layers:
        torch.nn.init.xavier_uniform_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
    rate = settings.length * (1 - settings.momentum) / settings.clip
    rows = torch.utils.data.TensorDataset(x, y)
    private, optimizer, criterion, loader = PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), rate, settings.momentum),
        criterion=torch.nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader(rows, -(-len(y) // settings.batches)),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=settings.epochs,
        max_grad_norm=settings.clip,
        grad_sample_mode="ghost",
    )
    batches = [batch for _ in range(settings.epochs) for batch in loader.batch_sampler]
    for step, batch in enumerate(map(torch.tensor, batches)):
        optimizer.param_groups[0]["lr"] = rate * (1 - settings.decays * step / len(batches))
        optimizer.zero_grad()
        criterion(private(x[batch]), y[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        return float((model.eval()(judged[0]).argmax(1) == judged[1]).float().mean())


def tuned(training: Rows, validation: Rows) -> Settings:
    """Finds the best of nine rates, and then tries three rates with each other change."""
    scores = {}

    def best_of(candidates: list[Settings]) -> Settings:
        scores.update(
            {settings: accuracy(training, validation, settings) for settings in candidates}
        )
        return max(scores, key=scores.__getitem__)

    first = best_of([Settings(2.0**power) for power in range(-3, 6)])
    changes = [
        first._replace(clip=0.5),
        first._replace(clip=8.0),
        first._replace(momentum=0.9),
        first._replace(decays=False, length=first.length / 2),
        first._replace(batches=16, length=first.length / 4),
    ]
    return best_of(
        [s._replace(length=s.length * factor) for s in changes for factor in (0.5, 1, 2)]
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # Opacus warns that its generator is not secure
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        training, validation, test = read(folder)
        best = tuned(training, validation)
        found = [100 * accuracy(training, test, best, seed) for seed in range(SEEDS)]
        spread = f"{min(found):.1f} to {max(found):.1f}"
        print(f"{folder.name}: {statistics.fmean(found):.1f} ({spread}), {best}", flush=True)
