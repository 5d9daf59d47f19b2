"""Recordings that are hard in the ways that real ones are, built from short clips with known text."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stapes.audio.recording import SAMPLE_RATE, Samples

UNSPACED = ("zh", "ja", "th")
# Prompts in the spoken language, which tempt the model to go on in that language.
PROMPTS = {
    "de": "Wir sprechen heute über Geschichte, Städte und Reisen.",
    "es": "Hoy hablamos de historia, ciudades y viajes.",
    "fr": "Nous parlons aujourd'hui d'histoire, de villes et de voyages.",
    "it": "Oggi parliamo di storia, città e viaggi.",
    "pt": "Hoje falamos de história, cidades e viagens.",
    "ru": "Сегодня мы говорим про историю, города и путешествия.",
}


@dataclass(frozen=True, eq=False)
class Sentence:
    """A clip that the model gets right alone, and what it writes for it."""

    name: str
    samples: Samples  # levelled
    speech: tuple[int, int]  # the samples at which the speech detector first and last hears it
    language: str
    text: str
    translation: str | None  # if that is English

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE


@dataclass(frozen=True)
class Placed:
    """A sentence in a recording, with the seconds at which its speech starts and ends."""

    sentence: Sentence
    start: float
    end: float
    channel: int = 0


@dataclass(frozen=True)
class Case:
    samples: Samples
    sentences: list[Placed]
    options: dict[str, Any] = field(default_factory=dict)
    # The sentences that were made quiet or narrow, with their new samples. They too must be right alone.
    changed: list[tuple[Sentence, Samples]] = field(default_factory=list)


class CaseBuilder:
    """Each public method builds one kind of case, with its own choice of clips, levels and pauses."""

    def __init__(self, sentences: Sequence[Sentence], music: Sequence[Samples], seed: str) -> None:
        self._sentences, self._music, self._random = sentences, music, random.Random(seed)

    def quiet_speaker(self) -> Case:
        return self._with_odd_speaker(lambda samples: _gain(samples, -self._random.uniform(20, 30)))

    def phone_speaker(self) -> Case:
        return self._with_odd_speaker(
            lambda samples: _gain(_band(samples, 300, 3400), -self._random.uniform(8, 18))
        )

    def unspaced_sentences(self) -> Case:
        language = self._language(UNSPACED, at_least=3)
        return self._join(self._pick(language, self._random.randint(3, 4)), language=language)

    def pause_between_sentences(self) -> Case:
        language = self._language(UNSPACED, at_least=2)
        return self._join(self._pick(language, 2), pauses=(0.8, 1.8), language=language)

    def music_before_speech(self) -> Case:
        case, music = self._join(self._pick("en", 2)), self._random.choice(self._music)
        length = min(round(self._random.uniform(4, 14) * SAMPLE_RATE), len(music))
        first = self._random.randint(0, len(music) - length)
        intro = _gain(levelled(music[first : first + length]), -self._random.uniform(0, 10))
        delay = length / SAMPLE_RATE
        moved = [Placed(each.sentence, each.start + delay, each.end + delay) for each in case.sentences]
        return Case(np.concatenate([intro, case.samples]), moved)

    def translated_sentences(self) -> Case:
        language = self._language(PROMPTS, at_least=4, translated=True)
        return self._join(self._pick(language, self._random.randint(3, 4), translated=True), task="translate")

    def translation_with_prompt(self) -> Case:
        language = self._language(PROMPTS, at_least=3, translated=True)
        earlier, *sentences = self._pick(language, self._random.randint(2, 3), translated=True)
        return self._join(sentences, task="translate", prompt=f"{PROMPTS[language]} {earlier.text}")

    def chinese_script(self) -> Case:
        tag = self._random.choice(["zh-CN", "zh-Hans", "zh-TW", "zh-Hant"])
        return self._join(self._pick("zh", self._random.randint(1, 2)), language=tag)

    def change_of_language(self) -> Case:
        other = self._language({each.language for each in self._sentences} - {"en"}, at_least=2)
        parts = [self._pick(language, self._random.randint(1, 2)) for language in ("en", other)]
        self._random.shuffle(parts)
        options = {"languages": ["en", other]} if self._random.random() < 0.5 else {}
        return self._join([*parts[0], *parts[1]], pauses=(0.3, 3), **options)

    def greeting(self) -> Case:
        other = self._language({each.language for each in self._sentences} - {"en"}, at_least=3)
        short = [each for each in self._sentences if each.language == "en" and each.seconds < 4]
        return self._join([self._random.choice(short), *self._pick(other, 3)])

    def crosstalk(self) -> Case:
        """A call in which the sides take turns and at times overlap, and each leaks into the other."""
        sentences, placed, position = self._pick("en", 4), [], 0
        sides = np.zeros((2, sum(len(each.samples) + SAMPLE_RATE for each in sentences)), np.float32)
        for turn, sentence in enumerate(sentences):
            sides[turn % 2, position : position + len(sentence.samples)] += sentence.samples
            start, end = ((position + sample) / SAMPLE_RATE for sample in sentence.speech)
            placed.append(Placed(sentence, start, end, turn % 2))
            position += len(sentence.samples) + round(self._random.uniform(-1, 1) * SAMPLE_RATE)
        delay = self._random.choice([0, 0, 40, 800])
        leak = _gain(np.roll(sides[::-1], delay, axis=1), -self._random.uniform(22, 42))
        return Case(sides + leak, placed, {"channels": "separate"})

    def _with_odd_speaker(self, change: Callable[[Samples], Samples]) -> Case:
        sentences = self._pick("en", self._random.randint(3, 4))
        return self._join(sentences, changed={self._random.randrange(len(sentences)): change})

    def _candidates(self, language: str, translated: bool) -> list[Sentence]:
        return [s for s in self._sentences if s.language == language and (s.translation or not translated)]

    def _language(self, among: Any, *, at_least: int, translated: bool = False) -> str:
        return self._random.choice(
            [code for code in sorted(among) if len(self._candidates(code, translated)) >= at_least]
        )

    def _pick(self, language: str, count: int, *, translated: bool = False) -> list[Sentence]:
        return self._random.sample(self._candidates(language, translated), count)

    def _join(
        self,
        sentences: list[Sentence],
        pauses: tuple[float, float] = (0.1, 1.2),
        changed: dict[int, Callable[[Samples], Samples]] | None = None,
        **options: Any,
    ) -> Case:
        """Put the sentences one after another. Those at the indices in `changed` are altered first."""
        parts: list[Samples] = []
        placed, altered = [], []
        for index, sentence in enumerate(sentences):
            position = sum(map(len, parts))
            placed.append(Placed(sentence, *((position + at) / SAMPLE_RATE for at in sentence.speech)))
            samples = sentence.samples
            if changed and index in changed:
                samples = changed[index](samples)
                altered.append((sentence, samples))
            parts.append(samples)
            parts.append(np.zeros(round(self._random.uniform(*pauses) * SAMPLE_RATE), np.float32))
        return Case(np.concatenate(parts[:-1]), placed, options, altered)


KINDS = [name for name in vars(CaseBuilder) if not name.startswith("_")]


def _gain(samples: Samples, decibels: float) -> Samples:
    return samples * np.float32(10 ** (decibels / 20))


def levelled(samples: Samples) -> Samples:
    return samples * np.float32(0.6 / np.abs(samples).max())


def _band(samples: Samples, low_hertz: int, high_hertz: int) -> Samples:
    spectrum, hertz = np.fft.rfft(samples), np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
    spectrum[(hertz < low_hertz) | (hertz > high_hertz)] = 0
    return np.fft.irfft(spectrum, len(samples)).astype(np.float32)
