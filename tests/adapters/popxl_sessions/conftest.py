import pytest
from doubles.selection import sdk_for


@pytest.fixture(autouse=True)
def sdk_environment(request):
    with sdk_for(request.node, "popxl", "popxl_addons") as environment:
        yield environment
