import llama_files
import pytest


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    scaling = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e5}
    return llama_files.seeded_model(
        tmp_path_factory.mktemp("llama"), rope_parameters=scaling, max_position_embeddings=40
    )


@pytest.fixture
def written(model, tmp_path):
    return lambda **how: llama_files.write(model, tmp_path / "model.gguf", **how)
