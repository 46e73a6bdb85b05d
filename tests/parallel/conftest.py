import pytest

from support.quantised import save_nvfp4_r1


@pytest.fixture(scope="session")
def r1(tmp_path_factory):
    """A tiny DeepSeek in NVFP4, with an MTP layer; and its twin with the weights unpacked."""
    return save_nvfp4_r1(tmp_path_factory.mktemp("r1"))
