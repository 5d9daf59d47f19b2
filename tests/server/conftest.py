import pytest

from tests.server.running import serving


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), "openai/whisper-tiny") as running:
        yield running
