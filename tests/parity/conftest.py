import pytest

from tests.parity.rig import Rig


@pytest.fixture
async def rig(tmp_path):
    made = Rig(tmp_path)
    async with made.exits:
        yield made
