"""A retry reuses its clip's encoder output, and nothing else does."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.config.engine_args import make_settings
from stapes.engine.decoder.encoder_cache import EncoderCache
from stapes.engine.decoder.model_runner import ModelRunner
from stapes.engine.decoder.scheduler import Limits
from stapes.engine.decoder.stepper import DecoderStepper
from stapes.engine.messages import GenerateRequest
from stapes.engine.sampling import Sampling
from stapes.engine.startup.loader import load_engine
from stapes.models.prompt import Audio, Tokens
from stapes.models.whisper.model import Whisper
from stapes.ops.cache import PagedCache
from tests.engine.decoder.test_decoder_only import SAMPLES, OneLayer
from tests.engine.scripted import Spec, drain
from tests.spoken import DOOR, KEYS, RIVER

CLIPS = [Audio(SAMPLES[:30, column].contiguous().numpy().tobytes()) for column in range(5)]
ENTRY_BYTES = 30 * 4 * (16 + 1 + 1)  # rows, key bias and samples


class Counting(OneLayer):
    def __init__(self):
        super().__init__()
        self.encoded = []

    def encode(self, clips):
        self.encoded += [CLIPS.index(replace(clip, fold=False)) for clip in clips]
        return super().encode(clips)


def make_stepper(entries, sequences=8, pages=20):
    model = Counting()
    runner = ModelRunner(model, PagedCache(model.cache_shape, pages, torch.float32))
    limits = Limits(pages, sequences, 512, 1000, encoder_cache_bytes=entries * ENTRY_BYTES)
    return DecoderStepper(Spec(cross_attention=False), runner, limits, 200), model.encoded


def attempt(clip, **fields):
    return replace(GenerateRequest([CLIPS[clip], Tokens((5,))], 3, retry_key=clip), **fields)


def run(stepper, *requests):
    for id, request in enumerate(requests):
        stepper.add(replace(request, id=id))
    return drain(stepper)


@pytest.mark.parametrize(
    ("change", "is_reused"),
    [
        ({"sampling": Sampling(temperature=1)}, True),
        ({"prompt": [Tokens((6, 7)), CLIPS[0], Tokens((5,))]}, True),
        ({"group": 1}, False),
        ({"retry_key": 1}, False),
        ({"retry_key": None}, False),
        ({"prompt": [CLIPS[1], Tokens((5,))]}, False),
        ({"prompt": [replace(CLIPS[0], fold=True), Tokens((5,))]}, False),
    ],
)
def test_only_the_same_clip_of_the_same_window_and_recording_is_reused(change, is_reused):
    stepper, encoded = make_stepper(entries=4)
    run(stepper, attempt(0))
    assert run(stepper, attempt(0, **change)) == run(make_stepper(entries=0)[0], attempt(0, **change))
    assert len(encoded) == (1 if is_reused else 2)


def test_nothing_is_kept_for_a_request_without_a_key():
    stepper, _ = make_stepper(entries=4)
    run(stepper, attempt(0, retry_key=None))
    assert stepper.encoder_cache.nbytes == 0


def test_the_least_recently_used_goes_first():
    stepper, encoded = make_stepper(entries=2)
    for clip in (0, 1, 0, 2, 0, 1):
        run(stepper, attempt(clip))
    assert (encoded, stepper.encoder_cache.nbytes) == ([0, 1, 2, 1], 2 * ENTRY_BYTES)


def test_a_retry_keeps_its_entry_while_it_queues_behind_other_windows():
    stepper, encoded = make_stepper(entries=1, sequences=1)
    run(stepper, attempt(0))
    run(stepper, attempt(1), attempt(2), attempt(0))
    assert encoded == [0, 1, 2]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2), st.integers(0, 4), st.booleans()), max_size=12),
    st.integers(1, 3),
)
def test_any_traffic_gives_the_uncached_tokens_within_the_budget_and_holds_nothing_after(arrivals, entries):
    def serve(stepper):
        results = {}
        for id, (clip, key, steps, is_aborted) in enumerate(arrivals):
            stepper.add(attempt(clip, retry_key=key, id=id, tokens_per_report=9))
            for _ in range(steps):
                results |= {output.id: list(output.tokens) for output in stepper.step()}
                assert stepper.encoder_cache.nbytes <= entries * ENTRY_BYTES
            if is_aborted:
                stepper.abort(id)
        return drain(stepper, results)

    stepper, encoded = make_stepper(entries, sequences=3)
    assert serve(stepper) == serve(make_stepper(entries=0, sequences=3)[0])
    # If an entry were still held, these could not all be kept.
    newcomers = [attempt(clip, group=1) for clip in range(entries)]
    run(stepper, *newcomers)
    encoded.clear()
    run(stepper, *newcomers)
    assert encoded == []


@pytest.mark.parametrize("name", ["whisper", "qwen3-asr", "fun-asr-ctc"])
def test_in_int8_a_retry_has_the_bits_of_the_uncached_path(saved, name, monkeypatch):
    model = str(saved(name)[0])
    stepper, _ = load_engine(make_settings(model=model, quantization="int8", fold="off"))
    model, encoded = stepper._runner._model, []
    encode = model.encode
    monkeypatch.setattr(model, "encode", lambda clips: encoded.extend(clips) or encode(clips))
    clips = [Audio(clip.pcm(samples)) for clip, samples in ((RIVER, 71000), (DOOR, 39000), (KEYS, 54000))]
    retries = [
        GenerateRequest(
            [clip, Tokens((7, 8))], 6, Sampling(1, seed=3), timed=True, tokens_per_report=9, id=id
        )
        for id, clip in enumerate(clips)
    ]

    def outputs(requests):
        for request in requests:
            stepper.add(request)
        reports = []
        while stepper.busy:
            reports += stepper.step()
        return sorted(reports, key=lambda report: report.id)

    uncached = outputs(retries)
    assert all(output.spans for output in uncached) == (name != "qwen3-asr")
    retries = [replace(request, retry_key=request.id) for request in retries]
    outputs([replace(request, sampling=Sampling()) for request in retries[::2]])
    encoded.clear()
    assert outputs(retries) == uncached
    assert encoded == [clips[1]]


def test_a_transcription_shares_one_encoding_among_its_retries_but_not_with_the_next(shared_llm, monkeypatch):
    """A benchmark that sends one clip again and again must measure the encoder each time."""
    llm = shared_llm("whisper", quantization="int8", fold="off")
    encode, acquire, encoded, attempts = Whisper.encode, EncoderCache.acquire, [], []
    monkeypatch.setattr(Whisper, "encode", lambda self, clips: encoded.extend(clips) or encode(self, clips))
    monkeypatch.setattr(EncoderCache, "acquire", lambda self, r: attempts.extend(r.clips) or acquire(self, r))

    def transcribe():
        """The transcript, and how often the whole clip was asked for and encoded. Random text is retried."""
        encoded.clear()
        attempts.clear()
        transcript = llm.transcribe(DOOR.path, language="en", max_completion_tokens=8)
        return transcript, attempts.count(attempts[0]), encoded.count(attempts[0])

    transcript, num_attempts, num_encodings = transcribe()
    assert (num_attempts > 2, num_encodings) == (True, 1)
    assert transcribe() == (transcript, num_attempts, 1)
    monkeypatch.setattr(EncoderCache, "charge", lambda *_: False)
    assert transcribe() == (transcript, num_attempts, num_attempts)
