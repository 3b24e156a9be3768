"""whisper.cpp and llama.cpp, as the tests meet them."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest
from command_line import TINY
from safetensors.numpy import load_file, save_file

import convert
from convert import seeded
from convert.formats import registry, weight_types

PYTHON = shlex.quote(sys.executable)
TRANSCRIBE = (
    "import sys; from pywhispercpp.model import Model; "
    "print(*(s.text for s in Model(sys.argv[1], n_threads=1).transcribe(sys.argv[2])))"
)
EMBEDDING = "model.decoder.embed_tokens.weight"


def needs(program):
    return pytest.mark.skipif(
        not shutil.which(program), reason=f"{program} is not on PATH; .ci/run installs it"
    )


def small_whisper(folder):
    """The seeded Whisper with the stock vocabulary, which is the only kind that whisper.cpp takes."""
    source, tiny = seeded.folder("whisper", "seeded"), convert.open_source("whisper", TINY)
    folder.mkdir(exist_ok=True)
    for path in (path for path in tiny.files if path not in tiny.weight_files):
        shutil.copyfile(path, folder / path.name)
    tensors = load_file(source / "model.safetensors")
    tensors[EMBEDDING] = np.resize(tensors[EMBEDDING], (51865, 128))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"vocab_size": 51865}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def changed(source, path, name, change):
    """A copy of a model file of any format, in which one tensor is `change(values)`."""
    file = next(each for each in registry.FORMATS if each.recognises(source)).open(source)
    record, values, data = file.tensors[name], change(file.values(name)), bytearray(source.read_bytes())
    stored = weight_types.encode(values.reshape(-1, values.shape[-1]), record.type)
    data[record.offset : record.offset + record.nbytes] = stored.tobytes()
    path.write_bytes(data)
    return path
