"""How many words get the right speaker: python -m benchmarks.speakers MANIFEST"""

import argparse
import io
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.audio import SAMPLE_RATE, decode_audio
from stapes import LLM, Transcript

_TURNS_PER_SPEAKER = 4
_TURN_SECONDS, _PAUSE_SECONDS = (1.5, 10), (0, 0.6)


@dataclass(frozen=True)
class Conversation:
    samples: NDArray[np.float32]
    ends: list[float]  # of each turn, in seconds
    speakers: list[int]  # of each turn


def assemble(manifest: Path, count: int, seed: int) -> list[Conversation]:
    """Two, three and four speakers in turn. A turn is an utterance, cut off if it is longer than drawn."""
    rng = random.Random(seed)
    utterances = defaultdict(list)
    for row in map(json.loads, manifest.read_text(encoding="utf-8").splitlines()):
        utterances[row["speaker"]].append(manifest.parent / row["audio"])
    eligible = [paths for paths in utterances.values() if len(paths) >= _TURNS_PER_SPEAKER]
    conversations = []
    for index in range(count):
        voices = [rng.sample(paths, _TURNS_PER_SPEAKER) for paths in rng.sample(eligible, 2 + index % 3)]
        turns = [(speaker, path) for speaker, paths in enumerate(voices) for path in paths]
        rng.shuffle(turns)
        pieces = []
        for _, path in turns:
            length, pause = (round(rng.uniform(*s) * SAMPLE_RATE) for s in (_TURN_SECONDS, _PAUSE_SECONDS))
            pieces.append(np.pad(decode_audio(io.BytesIO(path.read_bytes()))[:length], (0, pause)))
        ends = np.cumsum([len(piece) for piece in pieces]) / SAMPLE_RATE
        conversations.append(Conversation(np.concatenate(pieces), ends.tolist(), [s for s, _ in turns]))
    return conversations


def right_words(conversation: Conversation, transcript: Transcript) -> int:
    """Under the best one-to-one pairing of speakers. A word belongs to the turn that its middle is in."""
    pairs = [
        (
            conversation.speakers[np.searchsorted(conversation.ends[:-1], (word.start + word.end) / 2)],
            segment.speaker,
        )
        for segment in transcript.segments
        for word in segment.words
    ]
    true_count = max(conversation.speakers) + 1
    labels = range(max(true_count, 1 + max(found for _, found in pairs)))
    return max(
        sum(pairing[true] == found for true, found in pairs) for pairing in permutations(labels, true_count)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "manifest", type=Path, help="JSON Lines of English utterances, with audio and speaker"
    )
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--conversations", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    conversations = assemble(arguments.manifest, arguments.conversations, arguments.seed)
    with LLM(arguments.model) as llm:
        for known in (False, True):
            right = words = counted = 0
            for conversation in conversations:
                count = max(conversation.speakers) + 1
                transcript = llm.transcribe(
                    conversation.samples, language="en", spk=True, num_speakers=count if known else None
                )
                right += right_words(conversation, transcript)
                words += len(transcript.words)
                if len({segment.speaker for segment in transcript.segments}) == count:
                    counted += 1
            print(f"Count {'given' if known else 'estimated'}: {100 * right / words:.1f}% of {words} words")
            print(f"  {counted} of {len(conversations)} conversations have the right number of speakers")


if __name__ == "__main__":
    main()
