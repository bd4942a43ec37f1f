"""Clients' budgets: the most bytes of models that each may be sent."""

from collections.abc import Sequence

from keras_models.base.errors import InputError

UNLIMITED = 2**62


class Budgets:
    """Reads `--budgets`. An entry `ID=BYTES` sets one client's budget. The other clients take the
    plain numbers in turn, or have no limit if there are none."""

    def __init__(self, entries: Sequence[str]) -> None:
        parts = [entry.rpartition("=") for entry in entries]
        for entry, (_, _, number) in zip(entries, parts, strict=True):
            if not (number.isascii() and number.isdecimal() and len(number) < 19):
                raise InputError(
                    f"Can't read the budget {entry!r}. Give bytes, such as --budgets "
                    "300000,900000 for all clients in turn, or --budgets oslo=300000 for one."
                )
        self.named = {name: int(number) for name, equals, number in parts if equals}
        self._in_turn = [int(number) for _, equals, number in parts if not equals] or [UNLIMITED]
        self.smallest = min([*self.named.values(), *self._in_turn])

    def of(self, number: int, id: str) -> int:
        """Returns the budget of the client with that number and id in the dataset."""
        return self.named.get(id, self._in_turn[number % len(self._in_turn)])
