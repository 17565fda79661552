import pytest

from tests.chat.samples import write_text_files
from tests.server.harness import Server


@pytest.fixture(scope="session")
def _xml_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = write_text_files(folder / "model")
    with Server(folder, f"--model={model}", "--max_context=8192", "--disk_cache_gib=0") as server:
        yield server


@pytest.fixture
def server(_xml_server):
    """One shared server on the stand-in device, whose model writes its calls in XML."""
    _xml_server.say("Hello there.")
    yield _xml_server
    assert "Traceback" not in _xml_server.log and "failed" not in _xml_server.log
