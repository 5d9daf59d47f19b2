"""The speaker models beside their makers' code, and how their files are found."""

import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from stapes import StartupError
from stapes.config.engine import DEFAULT_SPEAKER_MODEL, EngineSettings
from stapes.models.speaker.campplus import CamPlusPlus
from stapes.models.speaker.config import WINDOW_SAMPLES
from stapes.models.speaker.resemblyzer import Resemblyzer
from stapes.models.speaker.segmentation import Segmentation
from stapes.models.speaker.sources import CAMPPLUS_FILES, find_speaker_files
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend
from tests.spoken import CAMPPLUS, DOOR, RIVER, dialogue, needs_campplus, samples_of

pytestmark = needs_campplus
WEIGHTS = CAMPPLUS / CAMPPLUS_FILES[0]


@pytest.mark.parametrize(("int8", "min_cosine"), [(False, 0.9999), (True, 0.99)])
@torch.inference_mode()
def test_campplus_equals_funasrs_on_each_clip_alone(int8, min_cosine):
    import kaldi_native_fbank as kaldi
    from funasr.models.campplus.model import CAMPPlus

    weights, upstream = torch.load(WEIGHTS), CAMPPlus(embedding_size=192).eval()
    upstream.load_state_dict(weights)
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    noise = np.random.default_rng(0).normal(0, 1e-3, 60000).astype(np.float32)
    clips = [(dialogue()[:60000] + noise)[-length:] for length in (24000, 8000, 60000, 32160)]
    found = CamPlusPlus(weights, make_backend(Precision(int8=int8)))(clips)
    for clip, voice in zip(clips, found, strict=True):
        bank = kaldi.OnlineFbank(options)
        bank.accept_waveform(16000, clip.tolist())
        levels = torch.tensor(np.array([bank.get_frame(i) for i in range(bank.num_frames_ready)]))
        assert torch.cosine_similarity(upstream((levels - levels.mean(0))[None])[0], voice, 0) > min_cosine


@torch.inference_mode()
def test_the_segmentation_equals_onnx_runtime():
    from onnxruntime import InferenceSession

    path = find_speaker_files(EngineSettings()).segmentation
    windows = np.stack([dialogue()[:WINDOW_SAMPLES], dialogue()[-WINDOW_SAMPLES:]])
    classes = np.exp(InferenceSession(str(path)).run(None, {"input_values": windows[:, None]})[0])
    # The classes are nobody, each speaker alone, and each pair.
    wanted = np.stack([classes[..., own].sum(2) for own in ([1, 4, 5], [2, 4, 6], [3, 5, 6])], 2)
    found = Segmentation(path, make_backend(Precision()))(list(windows))
    assert wanted.max() > 0.9
    assert found.view(2, -1, 3).numpy() == pytest.approx(wanted, abs=1e-3)


@torch.inference_mode()
def test_resemblyzer_equals_the_plain_network_on_each_clip_alone_at_any_level():
    weights = torch.load(find_speaker_files(EngineSettings(spk_model="resemblyzer")).voices, "cpu")
    network = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(40, 256, 3), "linear": torch.nn.Linear(256, 256)})
    network.load_state_dict(weights["model_state"], strict=False)
    filters = mel_filter_bank(201, 40, 0, 8000, 16000, "slaney", "slaney")
    mel_of = partial(spectrogram, power=2, pad_mode="constant", mel_filters=filters)
    clips = [samples_of(RIVER)[:25600], samples_of(DOOR)[:9001]]
    for clip, found in zip(clips, Resemblyzer(weights)([clips[0] / 100, clips[1]]), strict=True):
        mel = mel_of(clip * 10 ** (-30 / 20) / clip.std(), window_function(400), 400, 160)
        frames = torch.from_numpy(mel.T[: -(-len(clip) // 160)]).float()
        wanted = network.linear(network.lstm(frames)[0][-1]).relu()
        torch.testing.assert_close(found, wanted / wanted.norm(), atol=1e-4, rtol=0)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A ModelScope of ours on this machine, and an empty cache."""
    state = SimpleNamespace(content=WEIGHTS.read_bytes(), status=200, missing=0, asked=[], cache=tmp_path)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            self.send_response(state.status)
            self.send_header("Content-Length", len(state.content) + state.missing)
            self.end_headers()
            self.wfile.write(state.content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("STAPES_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield state
        server.shutdown()


def test_the_default_is_fetched_once(hub):
    first, second = (
        find_speaker_files(EngineSettings(spk_model=n)) for n in (DEFAULT_SPEAKER_MODEL, "cam++")
    )
    assert (first, first.voice_model, first.voices.read_bytes()) == (second, "campplus", hub.content)
    assert hub.asked == [
        f"/api/v1/models/{DEFAULT_SPEAKER_MODEL}/repo?Revision=master&FilePath={WEIGHTS.name}"
    ]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"status": 503}, "Unavailable"), ({"missing": 9}, "incomplete"), ({}, "checksum")],
)
def test_the_stand_by_is_declared_with_its_cause_and_nothing_bad_is_kept(hub, caplog, fault, cause):
    vars(hub).update(fault, content=b"<html>Please log in</html>")
    assert find_speaker_files(EngineSettings()).voice_model == "resemblyzer"
    assert "Resemblyzer stands by" in caplog.text
    assert cause in caplog.text
    assert not [path for path in hub.cache.rglob("*") if path.is_file()]


def test_a_model_that_was_asked_for_has_no_stand_by(hub):
    hub.status, hub.content = 404, b""
    with pytest.raises(StartupError, match="no CAM"):
        find_speaker_files(EngineSettings(spk_model="iic/absent"))


def test_a_folder_needs_no_hub(hub, tmp_path):
    shutil.copy(WEIGHTS, tmp_path)
    assert find_speaker_files(EngineSettings(spk_model=str(tmp_path))).voices == tmp_path / WEIGHTS.name
    assert hub.asked == []
