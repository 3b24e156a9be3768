"""Each known fault as a porter would make it, written from the sentence that names it and not from its code."""

from . import features, formulas, layout, precision, rows

MISTAKES = features.MISTAKES | formulas.MISTAKES | rows.MISTAKES | layout.MISTAKES | precision.MISTAKES
