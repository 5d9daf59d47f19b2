import numpy as np
import pytest
import torch
from stapes.models.speaker.encoder import SpeakerEncoder
from stapes.models.speaker.weights import weights_path
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from benchmarks.speakers import assemble, right_words
from stapes import InvalidRequestError, render
from stapes.engine.messages import Failure, SpeakerRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.steppers.speaker import SpeakerStepper
from stapes.models.prompt import Audio
from stapes.speech.speakers.diarization import find_speakers
from tests.shared_speech import SPEECH, manifest, needs_speech
from tests.spoken import DOOR, RIVER, dialogue, samples_of


def voices(*sizes):
    """Unit vectors about as far from their speaker's, and from other speakers', as real ones are."""
    chance = np.random.default_rng(0)
    common = chance.normal(size=256)
    speakers = np.repeat([1.3 * common + chance.normal(size=256) for _ in sizes], sizes, 0)
    found = speakers + 0.8 * chance.normal(size=speakers.shape)
    return (found / np.linalg.norm(found, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize(
    "sizes", [(1,), (2,), (60,), (9000,), (40, 40), (300, 8), (20, 30, 40, 50), (25,) * 12]
)
def test_the_number_of_speakers_is_estimated(sizes):
    assert len(find_speakers(voices(*sizes), None)) == len(sizes)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_given_number_is_kept_to(count):
    assert len(find_speakers(voices(40, 40, 40), count)) == count


def test_the_encoder_equals_the_plain_network_on_each_clip_alone_at_any_level():
    weights = torch.load(weights_path(), weights_only=True, map_location="cpu")["model_state"]
    network = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(40, 256, 3), "linear": torch.nn.Linear(256, 256)})
    network.load_state_dict(weights, strict=False)
    filters = mel_filter_bank(201, 40, 0, 8000, 16000, "slaney", "slaney")
    clips = [samples_of(RIVER)[:25600], samples_of(DOOR)[:9001]]
    for clip, found in zip(clips, SpeakerEncoder()([clips[0] / 100, clips[1]]), strict=True):
        clip = clip * 10 ** (-30 / 20) / clip.std()
        mel = spectrogram(
            clip, window_function(400), 400, 160, power=2, pad_mode="constant", mel_filters=filters
        )
        wanted = network.linear(
            network.lstm(torch.from_numpy(mel.T[: -(-len(clip) // 160)]).float())[0][-1]
        ).relu()
        assert found == pytest.approx((wanted / wanted.norm()).detach().numpy(), abs=1e-4)


def test_a_voice_request_fails_alone_and_can_be_cancelled():
    stepper = SpeakerStepper(SharedState())
    for id, clips in enumerate([[], [Audio(bytes(4))], [Audio(bytes(8))] * 3]):
        stepper.add(SpeakerRequest(clips, id))
    stepper.abort(1)
    assert isinstance(stepper.step()[0], Failure)
    [rows] = stepper.step()
    assert (rows.id, len(rows.data), stepper.busy) == (2, 3 * 256 * 4, False)


def test_without_the_voice_model_the_remedy_is_named_before_any_work(tiny, monkeypatch):
    monkeypatch.setattr("stapes.models.speaker.weights.find_spec", lambda _: None)
    with pytest.raises(InvalidRequestError, match="pip install --no-deps resemblyzer"):
        tiny.transcribe("absent.wav", spk=True)


def test_speakers_change_neither_words_nor_tokens(tiny):
    plain, labelled = (tiny.transcribe(dialogue(), spk=spk) for spk in (False, True))
    assert labelled.words == plain.words
    assert [t for s in labelled.segments for t in s.tokens] == [t for s in plain.segments for t in s.tokens]
    assert all(b"".join(token.bytes for token in s.logprobs).decode() == s.text for s in labelled.segments)
    with pytest.raises(InvalidRequestError, match="needs a transcript made with spk"):
        render(plain, "diarized_json")


@needs_speech
@pytest.mark.parametrize("count", [3, pytest.param(18, marks=pytest.mark.slow)])
def test_nine_words_in_ten_get_the_right_speaker(tiny, count):
    conversations = assemble(SPEECH / "librispeech" / "clean.jsonl", count, seed=7)
    transcripts = tiny.transcribe([c.samples for c in conversations], language="en", spk=True)
    assert sum(map(right_words, conversations, transcripts)) >= 0.9 * sum(len(t.words) for t in transcripts)


@needs_speech
def test_one_reader_is_one_speaker(tiny):
    paths = [row["audio"] for row in manifest("hard/manifest.jsonl") if row["kind"] == "long"]
    for transcript in tiny.transcribe(paths, language="en", spk=True):
        assert {segment.speaker for segment in transcript.segments} == {0}
