"""Word error rate of the default and exact modes: python -m benchmarks.accuracy MANIFEST..."""

import argparse
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from benchmarks.scoring import Clip, load_manifest, word_error_rate
from stapes import LLM, StapesError
from stapes.settings import DEFAULT_MODEL

MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "fold-off": {"fold": "off"},
    "exact": {"dtype": "float32", "fold": "off"},
}


def transcribe(arguments: argparse.Namespace, mode: str, manifest: Path, clips: list[Clip]) -> list[str]:
    saved = arguments.output_dir / f"{Path(arguments.model).name}.{mode}.{manifest.stem}.json"
    if arguments.reuse and saved.exists():
        return list(json.loads(saved.read_text()).values())
    texts = {}
    with LLM(arguments.model, threads=arguments.threads, **MODES[mode]) as llm:
        results = llm.transcribe_each([clip.audio for clip in clips], language="en")
        shown = track(results, f"{mode}, {manifest.name}", total=len(clips), console=Console(stderr=True))
        for clip, result in zip(clips, shown, strict=True):
            if isinstance(result, StapesError):
                raise result
            texts[f"{len(texts)} {clip.audio.name}"] = result.text
    saved.parent.mkdir(parents=True, exist_ok=True)
    saved.write_text(json.dumps(texts, indent=1))
    return list(texts.values())


def report(mode: str, name: str, references: list[str], hypotheses: list[str]) -> None:
    print(f"{mode:10}{name:20}{len(references):5} clips  WER {word_error_rate(references, hypotheses):.2f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+", type=Path, help="JSON Lines of English clips")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["default", "exact"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output-dir", type=Path, default=Path(__file__).parent / "results" / "accuracy")
    parser.add_argument("--reuse", action="store_true", help="score saved transcripts where there are any")
    arguments = parser.parse_args()

    for mode in arguments.modes:
        references: list[str] = []
        hypotheses: list[str] = []
        for manifest in arguments.manifests:
            clips = load_manifest(manifest)
            wanted, found = [clip.text for clip in clips], transcribe(arguments, mode, manifest, clips)
            report(mode, manifest.name, wanted, found)
            references += wanted
            hypotheses += found
        report(mode, "together", references, hypotheses)


if __name__ == "__main__":
    main()
