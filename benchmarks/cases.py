"""How often hard recordings come out right: python -m benchmarks.cases MANIFEST...

The manifests list short clips in several languages, and music as clips without text. Those that the model
gets right alone are joined into recordings with quiet speakers, changes of language and the like.
"""

import argparse
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import py3langid
from opencc import OpenCC

from benchmarks.case_recordings import KINDS, PROMPTS, UNSPACED, Case, CaseBuilder, Placed, Sentence, levelled
from stapes import LLM, Transcript
from stapes.audio.decode import decode
from stapes.audio.manifest import Clip, load_manifest
from stapes.audio.recording import FRAME_SAMPLES, Samples
from stapes.config.engine import DEFAULT_MODEL

MIN_SECONDS, MAX_SECONDS = 2, 9
MAX_CLIPS_PER_LANGUAGE = 40
# Two texts are the same sentence if they share this much of its letters. A translation is freer.
RIGHT_ALONE, PRESENT, PRESENT_IN_TRANSLATION = 0.75, 0.6, 0.4
# A word may start this many seconds outside the speech that the detector hears.
TIME_TOLERANCE = 0.5

_SIMPLIFIED, _TRADITIONAL = OpenCC("t2s"), OpenCC("s2t")


def share_found(sentence: str, text: str, language: str) -> float:
    """The share of the sentence's letters that `text` has in order, in runs too long to be chance."""
    wanted, found = (re.sub(r"\W", "", _SIMPLIFIED.convert(each)).lower() for each in (sentence, text))
    blocks = SequenceMatcher(None, wanted, found, autojunk=False).get_matching_blocks()
    min_run = 1 if language in UNSPACED else 3
    return sum(block.size for block in blocks if block.size >= min_run) / max(len(wanted), 1)


def faults_of(case: Case, transcript: Transcript) -> Iterator[str]:
    """Say what is wrong with the transcript, if anything."""
    translating = case.options.get("task") == "translate"
    for placed in case.sentences:
        sentence, text = placed.sentence, _text_of(transcript, placed)
        if translating:
            assert sentence.translation
            if share_found(sentence.translation, text, "en") < PRESENT_IN_TRANSLATION:
                yield f"lost or untranslated: {sentence.translation}"
        elif share_found(sentence.text, text, sentence.language) < PRESENT:
            yield f"lost: {sentence.text}"
    if not translating:
        yield from _words_outside_speech(case, transcript)
        if (found := {s.language for s in transcript.segments}) != {
            p.sentence.language for p in case.sentences
        }:
            yield f"languages: {found}"
    if tag := re.fullmatch("zh-(.+)", case.options.get("language", "")):
        yield from _wrong_characters(transcript.text, simplified=tag[1] in ("CN", "Hans"))


def _text_of(transcript: Transcript, placed: Placed) -> str:
    """The segments of the sentence's channel that come near it."""
    return "".join(
        segment.text
        for segment in transcript.segments
        if (segment.channel or 0) == placed.channel
        and segment.start < placed.end + TIME_TOLERANCE
        and segment.end > placed.start - TIME_TOLERANCE
    )


def _words_outside_speech(case: Case, transcript: Transcript) -> Iterator[str]:
    """Find words in a pause, in music or on the wrong channel, and words that belong across the pause."""
    for segment in transcript.segments:
        own = [placed for placed in case.sentences if placed.channel == (segment.channel or 0)]
        for word in segment.words:
            if not any(p.start - TIME_TOLERANCE <= word.start <= p.end + TIME_TOLERANCE for p in own):
                yield f"{word.word} starts at {word.start}, outside the speech"
    for before, after in zip(case.sentences, case.sentences[1:], strict=False):
        middle, opening = (before.end + after.start) / 2, _SIMPLIFIED.convert(after.sentence.text)
        early = _SIMPLIFIED.convert("".join(w.word for w in transcript.words if w.start < middle)).strip()
        late = _SIMPLIFIED.convert("".join(w.word for w in transcript.words if w.start >= middle)).strip()
        for cut in (1, 2, 3):
            if early.endswith(opening[:cut]) and late.startswith(opening[cut : cut + 2]):
                yield f"{opening[:cut]} lies before the pause at {middle:.1f}"


def _wrong_characters(text: str, *, simplified: bool) -> Iterator[str]:
    """Find the characters that only the other script has. Its national character set tells."""
    own_encoding, to_own = ("gb2312", _SIMPLIFIED) if simplified else ("big5", _TRADITIONAL)
    for character in text:
        if not character.encode(own_encoding, "ignore") and to_own.convert(character) != character:
            yield f"{character} is of the other script"


def _samples_and_speech(clip: Clip) -> tuple[Samples, tuple[int, int]]:
    with decode(clip.audio) as recording:
        frames = np.flatnonzero(recording.speech[0] > 127)
        bounds = (int(frames[0]), int(frames[-1]) + 1) if len(frames) else (0, 0)
        return levelled(recording.read(0, recording.num_samples)), (
            bounds[0] * FRAME_SAMPLES,
            bounds[1] * FRAME_SAMPLES,
        )


def right_alone(llm: LLM, clips: Sequence[Clip], saved: Path) -> list[Sentence]:
    """The clips whose language and text the model gets right. Their texts are saved for later runs."""
    audio = {clip.audio.name: _samples_and_speech(clip) for clip in clips}
    if not saved.exists():
        transcripts = llm.transcribe([samples for samples, _ in audio.values()])
        texts = {
            clip.audio.name: [transcript.text, None]
            for clip, transcript in zip(clips, transcripts, strict=True)
            if transcript.language == clip.language
            and share_found(clip.text or "", transcript.text, clip.language) >= RIGHT_ALONE
        }
        foreign = [clip.audio.name for clip in clips if clip.audio.name in texts and clip.language in PROMPTS]
        translations = llm.transcribe([audio[name][0] for name in foreign], task="translate")
        for name, transcript in zip(foreign, translations, strict=True):
            if py3langid.classify(transcript.text)[0] == "en" and not transcript.warnings:
                texts[name][1] = transcript.text
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps(texts, ensure_ascii=False, indent=1), encoding="utf-8")
    texts = json.loads(saved.read_text(encoding="utf-8"))
    return [
        Sentence(clip.audio.name, *audio[clip.audio.name], clip.language, *texts[clip.audio.name])
        for clip in clips
        if clip.audio.name in texts
    ]


def draw_case(llm: LLM, builder: CaseBuilder, kind: str) -> Case:
    """Build cases until the model gets a quiet or narrow sentence right alone, as it does the others."""
    while True:
        case: Case = getattr(builder, kind)()
        if all(
            share_found(sentence.text, llm.transcribe(samples).text, sentence.language) >= RIGHT_ALONE
            for sentence, samples in case.changed
        ):
            return case


def choose_clips(clips: Sequence[Clip], half: int) -> list[Clip]:
    """Take one half of the short clips, so that thresholds can be set on the other."""
    short = [clip for clip in clips if clip.text and MIN_SECONDS <= (clip.duration or 0) <= MAX_SECONDS]
    by_language: dict[str, list[Clip]] = {}
    for clip in sorted(short, key=lambda clip: zlib.crc32(clip.audio.name.encode())):
        by_language.setdefault(clip.language, []).append(clip)
    return [clip for own in by_language.values() for clip in own[half::2][:MAX_CLIPS_PER_LANGUAGE]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--half", type=int, choices=(0, 1), default=1, help="thresholds were set on half 0")
    parser.add_argument("--output-dir", type=Path, default=Path(__file__).parent / "results" / "cases")
    arguments = parser.parse_args()

    clips = [clip for manifest in arguments.manifests for clip in load_manifest(manifest)]
    music = [_samples_and_speech(clip)[0] for clip in clips if clip.audio.name.startswith("music")]
    saved = arguments.output_dir / f"{Path(arguments.model).name}.half-{arguments.half}.json"
    right: dict[str, list[bool]] = {}
    with LLM(arguments.model) as llm:
        sentences = right_alone(llm, choose_clips(clips, arguments.half), saved)
        for index in range(arguments.cases):
            if (kind := KINDS[index % len(KINDS)]) not in arguments.kinds:
                continue
            case = draw_case(llm, CaseBuilder(sentences, music, f"{arguments.seed} {index}"), kind)
            transcript = llm.transcribe(case.samples, **case.options)
            if faults := list(faults_of(case, transcript)):
                print(f"{index} {kind}: {'; '.join(faults[:3])}\n    {transcript.text}", flush=True)
            right.setdefault(kind, []).append(not faults)
    right["all"] = [each for own in right.values() for each in own]
    for kind, own in right.items():
        print(f"| {kind} | {sum(own)} of {len(own)} |")


if __name__ == "__main__":
    main()
