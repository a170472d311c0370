import pytest
from forked_ranks import launcher


@pytest.fixture(scope="module")
def ranks():
    return launcher()
