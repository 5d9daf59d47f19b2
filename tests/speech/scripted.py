"""An engine that says what a test scripts, about recordings whose samples tell their own time."""

import asyncio
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stapes.config.engine import EngineSettings
from stapes.engine.messages import EngineInfo, EngineOutput
from stapes.models.prompt import Choice, Tokens
from stapes.speech.recognizers.registry import make_recognizer
from stapes.speech.recognizers.speakers import EngineSpeakerModels
from stapes.speech.transcription.transcriber import Transcriber
from stapes.utils.repetition import repeating_tails
from tests.audio.media import marked
from tests.random_whisper import ID

WORD_SAMPLES = 8000


def clock(seconds, speech=None, probability=1.0):
    ramp = 0.25 + np.arange(round(seconds * 16000)) / 2**25
    return marked(ramp.astype(np.float32), speech, probability)


def name_of(number):
    """Words that neither look like a loop nor hold digits, which take longer to say."""
    return " " + "".join(chr(97 + digit) for digit in divmod(number * 263 % 676, 26)) + "z" * (number // 676)


def counted(*spans):
    """What is said in the (start, stop) seconds: a word every half second."""
    return "".join(
        name_of(n) for start, stop in spans for n in range(round(2 * start), round(2 * stop))
    ).strip()


@dataclass
class Heard:
    """One request, as a script sees it."""

    request: object
    timeline: np.ndarray  # the recording's sample at each position
    is_speech: np.ndarray
    context: bytes
    lead_in: int  # the samples of silence before the timeline

    @property
    def start(self):
        return self.timeline[0] / 16000

    @property
    def fold(self):
        return self.request.prompt[0].fold

    @property
    def temperature(self):
        return self.request.sampling.temperature

    def words(self, keep=lambda seconds: True):
        """(text, start, stop) of each word whose middle is in the request's audio."""
        middles = np.flatnonzero(
            (self.timeline % WORD_SAMPLES == WORD_SAMPLES // 2) & self.is_speech
        ).tolist()
        return [
            (
                name_of(int(self.timeline[at]) // WORD_SAMPLES),
                max(at - 4000, 0),
                min(at + 4000, len(self.timeline)),
            )
            for at in middles
            if keep(self.timeline[at] / 16000)
        ]


class ScriptedEngine:
    """`script(heard)` gives timed words, or a text that fills the audio.

    A token is a byte, and the model is unsure of every "?".
    """

    has_priorities = True

    def __init__(
        self,
        script,
        recording,
        prompts,
        *,
        fold=True,
        max_model_len=448,
        no_speech=0.0,
        language_logprob=0.0,
        constant_layers=0,
    ):
        self.info = EngineInfo(
            "cpu", None, "", "", fold, 2, max_model_len, 64, constant_layers=constant_layers
        )
        self._script, self._recording, self._prompts, self._no_speech = script, recording, prompts, no_speech
        self._language_logprob = language_logprob
        self._token_of = {prompts.token_bytes(token)[0]: token for token in range(256)}
        self.heard, self.open, self.timed = [], 0, True

    def _listen(self, request):
        samples = np.trim_zeros(request.prompt[0].samples, "f")
        timeline = np.round((samples.astype(np.float64) - 0.25) * 2**25).astype(int)
        context = b"".join(map(self._prompts.token_bytes, request.prompt[1].ids))
        is_speech = self._recording.speech[0, timeline // 512] > 0
        lead_in = len(request.prompt[0].samples) - len(samples)
        self.heard.append(Heard(request, timeline, is_speech, context, lead_in))
        return self.heard[-1]

    def _plan(self, heard):
        """Tokens up to the stop token, and the time of each."""
        said = self._script(heard)
        if not isinstance(said, list):
            said = [(said, 0, len(heard.timeline))]
        tokens, times = [], []
        for text, start, stop in said:
            data = text if isinstance(text, bytes) else text.encode()
            tokens += [self._token_of[byte] for byte in data]
            spoken = len(data.lstrip())  # The space before a word takes no time.
            times += [start] * (len(data) - spoken)
            times += [start + (stop - start) * i // spoken for i in range(spoken)]
        times += [said[-1][2] if said else 0] * 2
        return [*tokens, ID["endoftext"]], [heard.lead_in + time for time in times]

    async def generate(self, request):
        self.open += 1
        try:
            tokens, times = self._plan(self._listen(request))
            choices = [part.candidates[-1] for part in request.prompt if isinstance(part, Choice)]
            yield EngineOutput(
                0,
                choices=choices,
                choice_logprobs=[self._language_logprob] * len(choices),
                probe_prob=self._no_speech,
            )
            if len(tokens) <= len(request.forced):  # A model can always stop.
                tokens, times = (
                    [*request.forced, tokens[-1]],
                    times + times[-1:] * (len(request.forced) + 1 - len(tokens)),
                )
            taken = sum(len(part.ids) for part in request.prompt if isinstance(part, Tokens))
            max_tokens = min(request.max_tokens, self.info.max_model_len - taken)
            for count in range(len(request.forced) + 1, len(tokens) + 1):
                await asyncio.sleep(0)
                tails = repeating_tails(tokens[:count]) if count % 8 == 0 else []
                finish = "stop" if count == len(tokens) else "length" if count == max_tokens else None
                if any(length >= max(request.max_repeat_tokens, 4 * period) for period, length in tails):
                    finish = "repetition"
                logprob = -9 if tokens[count - 1] == self._token_of[ord("?")] else -0.1
                yield EngineOutput(
                    0,
                    [tokens[count - 1]],
                    [logprob],
                    finish_reason=finish,
                    spans=tuple(pairwise(times[: count + 1])) if finish and self.timed else (),
                )
                if finish:
                    return
        finally:
            self.open -= 1


def transcriber_of(engine, family):
    return Transcriber(make_recognizer(engine, family), EngineSpeakerModels(engine, EngineSettings()))


def transcribe(transcriber, recording, options, *, streamed):
    """Return the deltas and the transcript, after checking what must hold for any."""

    async def main():
        if streamed:
            return [event async for event in transcriber.stream(recording, options)]
        return [await transcriber.transcribe(recording, options)]

    *deltas, transcript = asyncio.run(main())
    if streamed:
        assert "".join(delta.text for delta in deltas) == transcript.text
    assert_words_in_order(transcript, recording.duration)
    return deltas, transcript


def assert_words_in_order(transcript, duration):
    assert "".join(word.word for word in transcript.words).replace(" ", "") == transcript.text.replace(
        " ", ""
    )
    times = [0, *(time for word in transcript.words for time in (word.start, word.end)), duration]
    assert all(before <= after for before, after in pairwise(times))
