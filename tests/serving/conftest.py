import pytest

from .common import save_adapter


@pytest.fixture
def adapter(minicpm, tmp_path):
    return save_adapter(minicpm, tmp_path / "adapter")
