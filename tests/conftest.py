import functools
import gc
import os
import sys
from collections import Counter
from importlib import resources

import pytest
import soundfile
from hypothesis import settings

import convert

collect_ignore = ["released/e19b10f"]  # its own tests give it the files that it lacks
if sys.platform != "linux":  # these hold a running program still
    collect_ignore += ["backends", "ggml_port", "graph/test_scheduler.py", "graph/test_verdict.py"]
    collect_ignore += [f"parity/test_{each}.py" for each in ("capture", "decoder", "matching")]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a thinned grid, every nth case is quick, and each whose id holds one of the given words."""
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("thinned"):
            nth = "every" in mark.kwargs and seen[item.function] % mark.kwargs["every"] == 0
            seen[item.function] += 1
            if not (nth or any(word in item.callspec.id for word in mark.args)):
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """What torch and transformers made as they were imported stays, so the collector need not walk it again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Workers share one cache. It is never the user's, unless one is named on purpose."""
    own = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "GGML_PARITY_CACHE", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    )
    os.environ.pop("GITHUB_STEP_SUMMARY", None)


@pytest.fixture(scope="session")
def speech():
    samples, _ = soundfile.read(resources.files("parity") / "data" / "speech.flac", dtype="float32")
    samples.flags.writeable = False
    return samples


@pytest.fixture(scope="session")
def checkpoint():
    @functools.cache
    def opened(arch, model="seeded"):
        return convert.open_source(arch, model)

    return opened


@pytest.fixture(scope="session")
def gguf_of(checkpoint, tmp_path_factory):
    @functools.cache
    def converted(arch, type, model):
        path = tmp_path_factory.mktemp("gguf") / f"{arch}-{type}.gguf"
        convert.convert(arch, checkpoint(arch, model), path, type=type)
        return path

    return lambda arch, type="f32", model="seeded": converted(arch, type, model)


@pytest.fixture(scope="session")
def small_whisper(tmp_path_factory):
    import other_runtimes

    return other_runtimes.small_whisper(tmp_path_factory.mktemp("small-whisper"))


@pytest.fixture(scope="session")
def whisper_cpp_file(small_whisper, tmp_path_factory):
    @functools.cache
    def converted(type="f16"):
        path = tmp_path_factory.mktemp("bin") / f"ggml-small-{type}.bin"
        convert.convert("whisper", small_whisper, path, type=type, format="whisper-cpp")
        return path

    return converted
