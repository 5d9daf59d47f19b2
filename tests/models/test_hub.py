"""The hub's own client, against a hub of ours on this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

from stapes import LLM, StartupError
from stapes.config.engine import EngineSettings
from stapes.config.engine_args import make_settings
from stapes.models.files import ModelFiles
from stapes.models.names import full_name
from stapes.models.registry import open_model
from tests.server.running import wait_for

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.main if revision == "main" else revision
        content, headers = hub.commits.get(commit, {}).get(name), {"X-Repo-Commit": commit}
        status, error = hub.errors.get(name) or hub.errors.get("*") or (200, None)
        if status == 200 and content is None:
            status, error = 404, "EntryNotFound" if commit in hub.commits else "RevisionNotFound"
        if status == 200:
            headers |= {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        elif error:
            headers["X-Error-Code"] = error
        self.send_response(status)
        for header, value in headers.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET" and status == 200:
            self.wfile.write(content[: len(content) // 2])
            hub.midway()
            self.wfile.write(content[len(content) // 2 :])
            hub.main = hub.next_main or hub.main

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `commits`. After each download, the branch moves to `next_main` if there is one."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = SimpleNamespace(
            commits={OLD: {}}, main=OLD, next_main=None, errors={}, midway=lambda: None
        )
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.hub
        server.shutdown()


@pytest.fixture
def moving(hub, saved):
    """A model whose branch moves after the first download, to a commit that cannot be run."""
    hub.commits[OLD] = {path.name: path.read_bytes() for path in saved("whisper")[0].iterdir()}
    hub.commits[NEW] = dict.fromkeys(hub.commits[OLD], b"changed")
    hub.next_main = NEW
    return hub


def test_all_files_come_from_one_commit_and_then_from_the_cache(moving):
    for _ in range(2):
        with LLM("owner/model", dtype="float32", fold="off"):
            moving.errors["*"] = (400, None)


def test_a_later_process_reads_the_commit_that_the_first_did(moving):
    settings, _ = open_model(make_settings(model="owner/model"))
    hf_hub_download("owner/model", "config.json")  # Another program updates the cache.
    restarted, family = open_model(EngineSettings.from_json(settings.to_json()))
    assert (restarted.commit, restarted.revision) == (OLD, None)
    assert family.files.require("tokenizer.json").read_bytes() == moving.commits[OLD]["tokenizer.json"]


def test_a_subfolder_shares_the_commit(hub):
    hub.commits = {commit: {"a/b": b"inner", "c": commit.encode()} for commit in (OLD, NEW)}
    hub.next_main = NEW
    files = ModelFiles("owner/model")
    files.subfolder("a").require("b")
    assert files.require("c").read_text() == OLD


@pytest.mark.parametrize(
    ("error", "complaint"),
    [
        ((401, "RepoNotFound"), r"wants a valid token for it \(401\).*HF_TOKEN.*did you mean turbo"),
        ((401, "GatedRepo"), r"is gated \(401\). Accept its terms .*HF_TOKEN"),
        ((403, "GatedRepo"), r"denies access .*\(403\). If the model is gated, accept its terms"),
        ((403, ""), r"denies access to it \(403\). Check the name; did you mean turbo"),
        ((404, "RepoNotFound"), r"under that name \(404\). Check the name; did you mean turbo"),
        ((404, "RevisionNotFound"), "has no revision 'v2'"),
    ],
)
def test_each_refusal_has_its_own_remedy(hub, error, complaint):
    hub.errors["*"] = error
    with pytest.raises(StartupError, match=complaint):
        LLM("trubo", revision="v2" if "Revision" in error[1] else None)


@pytest.mark.parametrize("name", ["smal", "whisper-small", "openai/whisper-smal"])
def test_a_mistyped_name_gets_the_right_one_and_nothing_else(hub, name, caplog):
    caplog.set_level("INFO", "stapes")
    hub.errors["*"] = (404, "RepoNotFound")
    with pytest.raises(StartupError, match=r"did you mean small\?"):
        LLM(name)
    assert not caplog.records


def test_a_slow_download_tells_the_log_how_far_it_is(hub, caplog, monkeypatch):
    caplog.set_level("INFO", "stapes")
    monkeypatch.setattr("stapes.models.hub._PROGRESS_SECONDS", 0.02)
    monkeypatch.setattr("os.isatty", lambda _: False)
    hub.commits[OLD] = {"weights": bytes(30 << 20)}
    hub.midway = lambda: wait_for(lambda: "10 MB so far" in caplog.text)
    assert ModelFiles("a/b").require("weights").stat().st_size == 30 << 20
    assert "Fetching weights of a/b: 10 MB so far" in caplog.text


def test_only_a_file_that_is_not_offered_leads_to_the_next_layout(hub):
    hub.commits[OLD] = {"fourth": b"4"}
    hub.errors = {"second": (403, None), "third": (400, None)}
    with pytest.raises(StartupError, match="third of a/b could not be downloaded"):
        ModelFiles("a/b").require("third", "fourth")
    assert ModelFiles("a/b").require("first", "second", "fourth").name == "fourth"


def test_a_refused_optional_file_is_not_passed_over_in_silence(hub, caplog):
    hub.errors["*"] = (403, "GatedRepo")
    assert ModelFiles("a/b").read_json("generation_config.json", optional=True) == {}
    assert "denies access to generation_config.json" in caplog.text


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("tiny", "openai/whisper-tiny"),
        ("small.en", "openai/whisper-small.en"),
        ("turbo", "openai/whisper-large-v3-turbo"),
        ("large", "openai/whisper-large-v3"),
        ("large-v1", "openai/whisper-large"),
        ("distil-large-v3", "distil-whisper/distil-large-v3"),
    ],
)
def test_a_short_name_stands_for_a_model_unless_a_folder_has_it(tmp_path, monkeypatch, short, full):
    monkeypatch.chdir(tmp_path)
    (tmp_path / short).mkdir()  # such as one for that model's transcripts
    assert ModelFiles(short).name == full_name(short) == full
    (tmp_path / short / "config.json").touch()
    assert ModelFiles(short).require("config.json").resolve() == tmp_path / short / "config.json"
    assert full_name(short) == str(tmp_path / short)
