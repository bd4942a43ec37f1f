"""Objects that are too large to send to another process, and are built again there."""

from collections.abc import Callable
from typing import Any


class Rebuilt:
    """Pickled as its `recipe`: a function and its arguments."""

    recipe: tuple[Callable[..., Any], tuple[Any, ...]]

    def __reduce__(self) -> Any:
        return self.recipe
