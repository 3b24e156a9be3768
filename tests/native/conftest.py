import functools

import pytest
from tiny_models import tiny

import native


@pytest.fixture(scope="session")
def encoder_of(tmp_path_factory):
    """Loads a tiny random model; keywords go to `native.load`."""

    @functools.cache
    def written(arch, type):
        return tiny(arch).write(tmp_path_factory.mktemp("tiny") / f"{arch}.gguf", type)

    def loaded(arch, type="f32", threads=1, **settings):
        return native.load(written(arch, type), threads=threads, **settings)

    return loaded
