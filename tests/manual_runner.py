"""Running the manual's examples with small models, in a scratch folder, against the tests' own servers."""

import argparse
import io
import json
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import pytest

from stapes.cli.main import _parse, main
from tests.bench.hub_copy import save_hub_copy
from tests.manual import ROOT
from tests.server.running import parse_flags
from tests.spoken import DOOR, RIVER, samples_of

TINY = "openai/whisper-tiny"
_EXAMPLE_ADDRESS = "127.0.0.1:8000"
_HUB_DATASET = "openslr/librispeech_asr"
_PROBE_CLIP = "src/stapes/engine/probe/0.wav"
_RATE = 16000


def write_example_files(folder):
    """Make the files that the examples name. Every recording but the probe clip says DOOR.text."""
    (folder / "saved.json").write_text(json.dumps({"segments": [{"text": DOOR.text, "start": 0, "end": 2}]}))
    for name in ("meeting.m4a", "clip.wav", "a.wav", "b.mp3", "calls/1.flac", "recordings/1.wav"):
        _encode(samples_of(DOOR), folder / name)
    (folder / _PROBE_CLIP).parent.mkdir(parents=True)
    (folder / _PROBE_CLIP).write_bytes((ROOT / _PROBE_CLIP).read_bytes())
    (folder / "recordings/1.txt").write_text(DOOR.text)
    (folder / "terms.txt").write_text("Stapes\nSilero\n")
    (folder / "clips.jsonl").write_text(json.dumps({"audio": "clip.wav", "text": DOOR.text}) + "\n")
    save_hub_copy(folder / "librispeech", [(DOOR.path, DOOR.text)])


def _encode(samples, path):
    codecs = {".m4a": "aac", ".mp3": "mp3", ".flac": "flac", ".wav": "pcm_s16le"}
    path.parent.mkdir(exist_ok=True)
    frame = av.AudioFrame.from_ndarray(np.array([samples]), format="flt", layout="mono")
    frame.sample_rate = _RATE
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codecs[path.suffix], rate=_RATE, layout="mono")
        file.mux([*stream.encode(frame), *stream.encode(None)])


def spoken_in(example):
    """The text of the recording that the example transcribes."""
    return RIVER.text if _PROBE_CLIP in example.code else DOOR.text


class BorrowedLLM:
    """A shared `LLM`, which an example may close without ending it for the other tests."""

    def __init__(self, llm):
        self._llm = llm

    def __getattr__(self, name):
        return getattr(self._llm, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._llm = None


class Runner:
    """Runs one example in the current folder. What the example prints goes to standard output.

    `load_model` stands in for `LLM`, and `get_server()` gives the server that the example is to call.
    """

    def __init__(self, monkeypatch, load_model, get_server):
        self._monkeypatch = monkeypatch
        self._get_server = get_server
        monkeypatch.setattr(
            "stapes.llm.LLM", lambda *args, **kwargs: BorrowedLLM(load_model(*args, **kwargs))
        )

    def run(self, example):
        if example.language == "python":
            return self._run_python(example.code, str(example))
        words = shlex.split(example.code)
        if words[0] == "arecord":  # The microphone hears clip.wav.
            self._monkeypatch.setattr("sys.stdin", io.TextIOWrapper(open("clip.wav", "rb")))  # noqa: SIM115
            words = words[words.index("|") + 1 :]
        match words:
            case ["python", "-c", code]:
                self._run_python(code, str(example))
            case ["curl", *_]:
                self._run_curl(example.code)
            case ["stapes", "bench", "serve", *flags]:
                self._run_benchmark(flags)
            case ["stapes", "transcribe" | "render" | "collect-env", *_]:
                assert main(words[1:]) == 0
            case _:
                pytest.fail(f"{example} cannot be run; add it to NOT_RUN with the reason")

    def _aimed_at_our_server(self, code):
        """The code with the address of a server that the tests have started."""
        if _EXAMPLE_ADDRESS in code:
            url = self._get_server().http.base_url
            address = f"{url.host}:{url.port}"
            code = code.replace(_EXAMPLE_ADDRESS, address)
            assert set(re.findall(r"://([^/\s'\"]*)", code)) == {address}
        else:
            assert not re.search(r"://|curl|openai import|import openai", code), "it names no local server"
        return code

    def _run_python(self, code, name):
        modules = set(sys.modules)
        try:
            exec(compile(self._aimed_at_our_server(code), name, "exec"), {"__name__": "__main__"})
            if "vllm" in sys.modules.keys() - modules:  # The example has put Stapes in vLLM's place.
                exec("from vllm import SamplingParams; from vllm.inputs import TextPrompt; print(TextPrompt)")
        finally:
            for alias in {"vllm", "vllm.inputs"} - modules:
                sys.modules.pop(alias, None)

    def _run_curl(self, command):
        program, *words = shlex.split(self._aimed_at_our_server(command))
        # --disable keeps out the user's own .curlrc.
        quietly = [program, "--disable", "--silent", "--show-error", "--noproxy", "*", *words]
        print(subprocess.run(quietly, capture_output=True, text=True, check=True, timeout=120).stdout, end="")

    def _run_benchmark(self, flags):
        stand_ins = {"openai/whisper-small": TINY, _HUB_DATASET: str(Path("librispeech").resolve())}
        flags = [stand_ins.get(word, word) for word in flags]
        assert main(["bench", "serve", *flags, "--base-url", str(self._get_server().http.base_url)]) == 0


def parse_stapes(words):
    """Put a `stapes` command through its parser, and `stapes serve` through its other checks too."""
    arguments = _parse(words)
    if words[0] == "serve" and not (
        arguments.ray or arguments.ray_address
    ):  # Those would look for a cluster.
        parse_flags(*words[1:])
    return arguments


class _Parsed(BaseException):
    """Stops a program once its arguments have been accepted."""


def parse_module(module, words, monkeypatch):
    """Run `python -m module` as far as its argument parser."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *args, **kwargs):
        _, unknown = parse(parser, *args, **kwargs)
        assert not unknown
        raise _Parsed

    with monkeypatch.context() as patch, _not_imported(module), pytest.raises(_Parsed):
        patch.setattr("sys.argv", [module, *words])
        patch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
        runpy.run_module(module, run_name="__main__")


@contextmanager
def _not_imported(module):
    """runpy warns about a module that another test has imported."""
    imported = sys.modules.pop(module, None)
    try:
        yield
    finally:
        if imported:
            sys.modules[module] = imported
