"""The kind of input that each architecture takes."""

from dumps.upstream import Architecture, AudioInput, NamedInput, TextInput
from parity.inputs.arguments import Arguments
from parity.inputs.kinds import Inputs, Recordings, Texts

KINDS: dict[type, type[Inputs]] = {AudioInput: Recordings, TextInput: Texts, NamedInput: Arguments}


def kind_of(architecture: Architecture) -> type[Inputs]:
    return KINDS[type(architecture.input)]
