import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    """Where derived files are kept."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"
