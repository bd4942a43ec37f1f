"""Divides a whole number in proportion to shares."""

from collections.abc import Sequence


def apportion(shares: Sequence[float], total: int) -> list[int]:
    """Splits `total` into whole numbers. Every positive share gets at least one, if possible."""
    counts = [int(share > 0 and total >= len(shares)) for share in shares]
    for _ in range(total - sum(counts)):
        counts[
            max(range(len(shares)), key=lambda index: shares[index] / (counts[index] + 0.5))
        ] += 1
    return counts
