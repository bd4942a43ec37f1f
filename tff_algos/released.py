"""The names of earlier releases, as aliases of today's. Nothing in fedweave uses them."""

from typing import Any

from keras_models.merging.rules import MergeRule
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.templates import averaging

Worked = ClientResult

for _class, _name, _alias in (
    (ClientContext, "fit", ClientContext.loss),
    (ClientResult, "groups", property(lambda result: result.weights.groups)),
    (ClientResult, "statistics", property(lambda result: result.weights.statistics)),
    (MergeRule, "settle", MergeRule.merge),
):
    setattr(_class, _name, _alias)


class AveragingMethod(averaging.AveragingMethod[Any]):
    """The base of users' own methods. A subclass may define `work` in place of `client_update`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "work" in vars(cls) or (hasattr(cls, "work") and _is_abstract(cls.client_update)):
            cls.client_update = lambda self, *arguments: self.work(*arguments)  # type: ignore


def _is_abstract(function: object) -> bool:
    return getattr(function, "__isabstractmethod__", False)
