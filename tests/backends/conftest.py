import pytest
from backends.small_model import SmallModel


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return SmallModel(tmp_path_factory.mktemp("small-model"))
