"""The one catalogue of faults. Its entries are written against kinds of layer, though some kinds, such as
FSMN, occur in one family of models alone.

Where two faults compute the same thing, the one that comes first is reported.
"""

from parity.faults import (
    formula,
    front_end,
    given,
    keys,
    layout,
    length,
    local,
    mask,
    norms,
    options,
    order,
    positions,
    precision,
    rotation,
    table_rows,
)

KINDS = {
    "front end": front_end.FAULTS,
    "options": options.FAULTS,
    "constant or formula": formula.FAULTS,
    "positions": positions.FAULTS + rotation.FAULTS,
    "mask": keys.FAULTS + mask.FAULTS,
    "length": length.FAULTS,
    "layout": layout.FAULTS,
    "local": local.FAULTS,
    "order": order.FAULTS,
    "precision": precision.FAULTS,
}

CATALOGUE = [fault for faults in KINDS.values() for fault in faults]
# The forms that a measured difference is put in. The input comes first, as all else reads it.
MEASURED = [fault for each in (table_rows, keys, rotation, norms, front_end) for fault in each.MEASURED]
MEASURED += formula.OF_OTHER_MODELS
SOUGHT = [fault for fault in (*given.MEASURED, *CATALOGUE, *MEASURED) if fault.provable and fault.sought]
ALLOWED = {fault.id: fault for fault in (*given.MEASURED, *CATALOGUE, *MEASURED) if fault.provable}
