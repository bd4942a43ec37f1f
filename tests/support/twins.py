"""A simulation of the very rows that real sites use, which they have split and screened."""

import numpy as np
import tree

from pipelines.data.dataset import SHARES, Dataset
from pipelines.sites.site_rows import Schema
from pipelines.training.federation import Federation

_POOLS_FROM = 1000  # the server's parts are renumbered, to make room for more clients


class _Twin(Dataset):
    """Each client inside a site is a client. The server's rows are the coordinator's."""

    def __init__(self, agreed, agents):
        pools = {
            name: {**pool, "parts": [part + _POOLS_FROM for part in pool["parts"]]}
            for name, pool in agreed.pools.items()
        }
        self._describe({**agreed.manifest, "sites": {}, "pools": pools})
        self.path, self._agreed, self.clients, self._sources = agreed.path, agreed, [], []
        for party in agreed.clients:
            assert party["role"] in ("anchor", "train")
            rows = agents[party["site"]]._file.under(Schema(*agreed.manifest["schema"]))
            for place in range(party["clients"]):
                shares = {share: rows.read_client("train", share, place) for share in SHARES}
                self._sources.append(shares)
                self.clients.append(
                    {
                        "id": party["id"] + (f"-{place}" if place else ""),
                        "role": party["role"],
                        "examples": len(shares["main"].labels),
                        "shares": {share: len(held.labels) for share, held in shares.items()},
                        "label_counts": agreed.label_counts(),
                    }
                )

    def label_counts(self):
        return self._agreed.label_counts()

    def read(self, *parts, share="main"):
        if parts[0] >= _POOLS_FROM:
            return self._agreed.read(*(part - _POOLS_FROM for part in parts))
        held = (self._sources[part][share] for part in parts)
        return tree.map_structure(lambda *columns: np.concatenate(columns), *held)


def twin_of(real, network):
    return Federation(_Twin(real.dataset, network.agents))
