"""A fake transducer: a new kind of model, added from this one file.

It has no prompt, no sampling and no stop token. Its window is 12 s, and each token has its own span, with
pauses between them. It has the three parts that a real one needs: a `Family`, a `Stepper` and a `Recognizer`.

What it hears are beeps, one for each word, whose pitch tells the word. `speak` lays them over real speech,
so that the real speech detector lets them through.
"""

import json
from contextlib import aclosing

import numpy as np

from stapes.engine.messages import AudioRequest, EngineInfo, EngineOutput
from stapes.engine.startup.kinds import LoadedModel, register_kind
from stapes.errors import InvalidRequestError
from stapes.models.prompt import Audio
from stapes.models.registry import register_family
from stapes.speech.recognizers.base import Capabilities, Hypothesis, NoPrompt, Token
from stapes.speech.recognizers.registry import register_recognizer
from stapes.speech.recognizers.splice import tokens_after
from tests.spoken import RIVER, samples_of

KIND = "fake_transducer"
WINDOW_SAMPLES = 12 * 16000
ALPHABET = "alfa bravo charlie delta echo foxtrot golf hotel india juliett kilo lima mike november oscar papa"
VOCABULARY = ALPHABET.split()

FRAME_SAMPLES = 320
WORD_SAMPLES, PAUSE_SAMPLES = 16 * FRAME_SAMPLES, 8 * FRAME_SAMPLES  # 0.32 s and 0.16 s
# The beeps lie above SPEECH_HERTZ, where `speak` leaves no speech.
SPEECH_HERTZ, FIRST_HERTZ, STEP_HERTZ = 5000, 6000, 100
BEEP_AMPLITUDE = 0.005


def speak(*parts):
    """Make audio of sentences, given as text, and silences, given as seconds.

    Returns the samples, and each word as (text, start, end) in seconds.
    """
    spectrum = np.fft.rfft(speech := samples_of(RIVER))
    spectrum[np.fft.rfftfreq(len(speech), 1 / 16000) > SPEECH_HERTZ] = 0
    speech = np.fft.irfft(spectrum)[4800:44800]
    samples, words = np.zeros(0), []
    for part in parts:
        if not isinstance(part, str):
            samples = np.concatenate([samples, np.zeros(round(part * 16000))])
            continue
        sentence = np.resize(speech, len(part.split()) * (WORD_SAMPLES + PAUSE_SAMPLES))
        for index, word in enumerate(part.split()):
            start = index * (WORD_SAMPLES + PAUSE_SAMPLES)
            hertz = FIRST_HERTZ + STEP_HERTZ * VOCABULARY.index(word)
            beep = BEEP_AMPLITUDE * np.sin(2 * np.pi * hertz / 16000 * np.arange(WORD_SAMPLES))
            sentence[start : start + WORD_SAMPLES] += beep
            words.append(
                (word, (len(samples) + start) / 16000, (len(samples) + start + WORD_SAMPLES) / 16000)
            )
        samples = np.concatenate([samples, sentence])
    return samples.astype(np.float32), words


def hear(samples):
    """Yield (token, span) for each beep of which more than half lies in the samples."""
    frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    window = np.hanning(FRAME_SAMPLES)
    bins = (FIRST_HERTZ + STEP_HERTZ * np.arange(len(VOCABULARY))) * FRAME_SAMPLES // 16000
    amplitudes = np.abs(np.fft.rfft(frames * window)[:, bins]) * 2 / window.sum()
    is_beep = amplitudes.max(axis=1) > BEEP_AMPLITUDE / 2
    for first, stop in np.flatnonzero(np.diff(is_beep, prepend=False, append=False)).reshape(-1, 2).tolist():
        if (stop - first) * FRAME_SAMPLES > WORD_SAMPLES / 2:
            yield (
                int(amplitudes[first:stop].sum(axis=0).argmax()),
                (first * FRAME_SAMPLES, stop * FRAME_SAMPLES),
            )


class TransducerFamily:
    kind = KIND

    def __init__(self, files):
        self.files = files
        self.vocabulary = files.read_json("config.json")["vocabulary"]


class TransducerStepper:
    """Answers one request in each step, with a single output."""

    request_type = AudioRequest

    def __init__(self, shared_state):
        self._shared_state = shared_state
        self._waiting = {}

    @property
    def busy(self):
        return bool(self._waiting)

    def add(self, request):
        self._waiting[request.id] = request

    def abort(self, request_id):
        self._waiting.pop(request_id, None)

    def step(self):
        request = self._waiting.pop(next(iter(self._waiting)))
        self._shared_state.set_running([request.id])
        assert len(request.audio.samples) <= WINDOW_SAMPLES
        heard = list(hear(request.audio.samples))
        kept = heard[: request.max_tokens]
        output = EngineOutput(
            request.id,
            tokens=tuple(token for token, _ in kept),
            logprobs=(-0.05,) * len(kept),
            finish_reason="stop" if kept == heard else "length",
            spans=tuple(span for _, span in kept),
        )
        return [output]


def load_transducer(family, context):
    info = EngineInfo(
        backend="numpy",
        isa=None,
        dtype="float32",
        quantization="none",
        fold=False,
        threads=1,
        max_model_len=1,
        max_num_seqs=4,
    )
    silence = AudioRequest(Audio(np.zeros(16000, np.float32).tobytes()))
    return LoadedModel(TransducerStepper(context.shared_state), info, (silence,))


class TransducerRecognizer:
    capabilities = Capabilities(max_window_samples=WINDOW_SAMPLES, default_language="en")

    def __init__(self, engine, family):
        self._engine = engine
        self._vocabulary = family.vocabulary

    @property
    def max_concurrency(self):
        return self._engine.info.max_concurrency

    @property
    def full_batch_size(self):
        return self._engine.info.target_concurrency

    def validate(self, options):
        if set(options.languages) - {"en"}:
            raise InvalidRequestError("this model knows no language but en", param="language")
        return []

    def prompt_builder(self, options):
        return NoPrompt()

    def can_fold(self, chunk):
        return False

    async def detect_language(self, chunk, candidates, group):
        raise AssertionError("it is not among the capabilities")

    async def recognize(self, request, on_partial=None):
        assert not (request.temperature or request.fold or request.context.has_text)
        message = AudioRequest(
            Audio(request.chunk.samples().tobytes()),
            max_tokens=request.max_tokens,
            group=request.group,
        )
        async with aclosing(self._engine.generate(message)) as outputs:
            [output] = [output async for output in outputs]
        tokens = [
            Token(token, f" {self._vocabulary[token]}".encode(), logprob, span)
            for token, logprob, span in zip(output.tokens, output.logprobs, output.spans, strict=True)
        ]
        tokens = tokens_after(request.prefix, tokens)
        return Hypothesis.for_request(request, [*request.prefix, *tokens], finish_reason=output.finish_reason)


def save_transducer(folder):
    """Register the kind in this process, and write a checkpoint of it."""
    register_family(KIND, TransducerFamily)
    register_kind(KIND, load_transducer)
    register_recognizer(KIND, TransducerRecognizer)
    (folder / "config.json").write_text(json.dumps({"model_type": KIND, "vocabulary": VOCABULARY}))
    return folder
