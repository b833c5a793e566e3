import pytest

from . import models


@pytest.fixture(autouse=True)
def seeded():
    models.rng.seed(0)
