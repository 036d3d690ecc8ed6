import shutil

import pytest

from deployer.templates import DEPLOY


@pytest.fixture
def app(tmp_path):
    """A copy of the sample."""
    return shutil.copytree(DEPLOY / "sample", tmp_path / "app")
