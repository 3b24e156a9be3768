"""The one catalogue of faults. Its entries are written against kinds of layer, though some kinds, such as
FSMN, occur in one family of models alone.

Where two faults compute the same thing, the one that comes first is reported.
"""

from parity.faults import (
    formula,
    front_end,
    layout,
    length,
    local,
    mask,
    options,
    order,
    positions,
    precision,
)

KINDS = {
    "front end": front_end.FAULTS,
    "options": options.FAULTS,
    "constant or formula": formula.FAULTS,
    "positions": positions.FAULTS,
    "mask": mask.FAULTS,
    "length": length.FAULTS,
    "layout": layout.FAULTS,
    "local": local.FAULTS,
    "order": order.FAULTS,
    "precision": precision.FAULTS,
}

CATALOGUE = [fault for faults in KINDS.values() for fault in faults]
