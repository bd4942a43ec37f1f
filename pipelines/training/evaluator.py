"""Which rows each protocol scores, and how they are predicted."""

import functools
from typing import Any

from keras_models.inference import Parameters, Predictor, build_predictor
from pipelines.reports import scores
from pipelines.training.feed import Feed, Loader
from tff_algos.evaluation import build_evaluation


class Evaluator:
    def __init__(self, feed: Feed, predictor: Predictor, owners: list[int] | None = None) -> None:
        """`owners` are the training clients that use this model; by default all."""
        self.parameter_spec = predictor.parameter_spec
        self._owners = owners or feed.dataset.numbers("anchor", "train")
        self._feed = feed
        self._dataset = feed.dataset
        self._commonest = int(feed.dataset.label_counts().argmax())
        self._evaluation = functools.cache(functools.partial(build_evaluation, predictor))

    def protocols(self) -> list[str]:
        """Those that this dataset has rows for."""
        own = self._shares("test")
        rows = {
            "unseen_clients": self._held_out("unseen"),
            "own_test": own,
            "global_test": own or self._dataset.pools["global_test"]["parts"],
        }
        return [protocol for protocol, found in rows.items() if found]

    def score(self, protocol: str, parameters: Parameters) -> dict[str, Any]:
        if protocol == "global_test":
            parts = [*map(self._feed.rows, self._dataset.pools["global_test"]["parts"])]
            return self.pooled(parameters, parts or list(self._shares("test").values()))
        clients = self._held_out("unseen") if protocol == "unseen_clients" else self.own_tests()
        return self._by_client(parameters, clients)

    def own_tests(self) -> dict[str, Loader]:
        return self._loaders(self._owners, "test", cache=False)

    def validate(self, parameters: Parameters) -> dict[str, Any] | None:
        clients = self._validation_clients
        return self._by_client(parameters, clients) if clients else None

    def pooled(self, parameters: Parameters, parts: list[Loader]) -> dict[str, Any]:
        """These rows are no one client's, so each is predicted alone, as by `serving_default`."""
        tallies, confusion = self._evaluation(zero_shot=False)(parameters, parts)
        found = scores.of_tally(scores.pool(tallies), self._dataset.classes, self._commonest)
        return {**found, "examples": int(confusion.sum()), "confusion": confusion.tolist()}

    def _by_client(self, parameters: Parameters, clients: dict[str, Loader]) -> dict[str, Any]:
        tallies, confusion = self._evaluation(zero_shot=True)(parameters, list(clients.values()))
        each = [scores.of_tally(tally, self._dataset.classes, self._commonest) for tally in tallies]
        found = {
            **scores.mean(each),
            "examples": int(confusion.sum()),
            "confusion": confusion.tolist(),
            "accuracy_by_client": {
                name: own["accuracy"] for name, own in zip(clients, each, strict=True)
            },
        }
        if tallies[0].experts.size:
            routed = zip(clients, tallies, strict=True)
            found["rows_by_expert"] = {name: tally.experts.tolist() for name, tally in routed}
        return found

    @functools.cached_property
    def _validation_clients(self) -> dict[str, Loader]:
        return self._held_out("validation", cache=True) or self._shares("validation", cache=True)

    def _held_out(self, role: str, cache: bool = False) -> dict[str, Loader]:
        return self._loaders(self._dataset.numbers(role), "main", cache)

    def _shares(self, share: str, cache: bool = False) -> dict[str, Loader]:
        return self._loaders(self._dataset.numbers("anchor", "train"), share, cache)

    def _loaders(self, numbers: list[int], share: str, cache: bool) -> dict[str, Loader]:
        clients = self._dataset.clients
        return {
            clients[number]["id"]: self._feed.rows(number, share, cache=cache)
            for number in numbers
            if clients[number]["shares"][share]
        }


class PrototypeEvaluator:
    """The mean over prototypes, with each one's figures under `prototypes`. Under `own_test` each
    client uses the model of its own prototype, and the mean is over clients."""

    def __init__(self, feed: Feed, members: dict[str, Any]) -> None:
        self._each = {
            name: Evaluator(feed, build_predictor(spec), spec["clients"])
            for name, spec in members.items()
        }
        first = next(iter(self._each.values()))
        models = {name: own.parameter_spec.model for name, own in self._each.items()}
        self.parameter_spec = first.parameter_spec._replace(model=models)
        self.protocols = first.protocols

    def score(self, protocol: str, parameters: Parameters) -> dict[str, Any]:
        found = {
            name: own.score(protocol, parameters._replace(model=parameters.model[name]))
            for name, own in self._each.items()
            if protocol != "own_test" or own.own_tests()
        }
        return scores.over_prototypes(found, by_client=protocol == "own_test")

    def validate(self, parameters: Parameters) -> dict[str, Any] | None:
        found: dict[str, Any] = {
            name: own.validate(parameters._replace(model=parameters.model[name]))
            for name, own in self._each.items()
        }
        return scores.over_prototypes(found, by_client=False) if all(found.values()) else None


AnyEvaluator = Evaluator | PrototypeEvaluator


def evaluator_for(feed: Feed, spec: dict[str, Any]) -> AnyEvaluator:
    if spec["kind"] == "prototypes":
        return PrototypeEvaluator(feed, spec["members"])
    return Evaluator(feed, build_predictor(spec))
