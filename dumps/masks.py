"""Values that stand for "hidden", such as -1e9 or -inf. Their size means nothing, so they enter no norm."""

import numpy as np

from dumps.format import Array

HIDING, MASKED = -9e3, -1e9  # every mask value is below the first; we write the second
_MODERATE = np.array([1e4, 3e4, 5e4, 65504, 1e5, 1e6])  # sizes that a real value may have too
_HUGE, _APART = 1e7, 50


def mask_sized(sizes: Array) -> bool:
    return bool(((sizes >= _HUGE) | (np.abs(sizes[:, None] / _MODERATE - 1).min(axis=1) < 0.02)).all())


def mask_of(value: Array) -> Array | None:
    """Where the mask values are, if there are any: of a size that masks have, and far from all the others."""
    if not value.min(initial=0) <= HIDING:
        return None
    mask = np.asarray(value <= HIDING)
    sizes = -np.unique(value[mask])
    apart = not mask.all() and np.abs(value[~mask]).max() < sizes.min() / _APART
    return mask if apart and mask_sized(sizes) else None


def blanked(value: Array, mask: Array | None) -> Array:
    return value if mask is None else np.where(mask, 0, value)
