"""Puts figures on a common scale."""

from collections.abc import Sequence


def min_max(values: Sequence[float]) -> list[float]:
    """From 0 for the least to 1 for the greatest, or 0.5 for each if they are all alike."""
    low, high = min(values), max(values)
    return [(value - low) / (high - low) for value in values] if high - low > 1e-12 else [0.5] * len(values)
