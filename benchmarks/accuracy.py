"""Error rates of several engines, side by side: python -m benchmarks.accuracy MANIFEST..."""

import argparse
import json
from pathlib import Path

from benchmarks.engines.catalogue import create_engines
from benchmarks.engines.engine import Engine
from benchmarks.errors import EngineError
from benchmarks.load import send_clips
from benchmarks.machine import describe_machine
from benchmarks.server import run_server
from stapes.audio.manifest import Clip, load_manifest
from stapes.bench.scoring import error_rate
from stapes.config.engine import DEFAULT_MODEL

_CLIENTS = 8  # Only to finish sooner; nothing is timed here.


def transcribe(engine: Engine, clips: list[Clip], saved: Path) -> None:
    saved.parent.mkdir(parents=True, exist_ok=True)
    engine.prepare()
    launch = engine.launch(_CLIENTS)
    with run_server(launch, saved.with_suffix(".log")) as server:
        load = send_clips(server.url, clips, _CLIENTS, launch.fields)
    if load.errors:
        raise EngineError(f"{engine.name} failed: {load.errors[0]}")
    texts = {
        f"{index} {reply.sample.clip.audio.name}": reply.text for index, reply in enumerate(load.outcomes)
    }
    saved.write_text(json.dumps(texts, indent=1, ensure_ascii=False), encoding="utf-8")


def format_table(clips: list[Clip], groups: list[str], texts: dict[str, list[str]]) -> str:
    """A row per group, then one for all the speech. Clips without words are counted, not scored."""
    rows = {group: [i for i, own in enumerate(groups) if own == group] for group in groups}
    rows["all speech"] = [i for i, clip in enumerate(clips) if clip.text]
    lines = [["Set", "Clips", *texts], ["---"] * (2 + len(texts))]
    for name, members in rows.items():
        cells = [_score([clips[i] for i in members], [own[i] for i in members]) for own in texts.values()]
        lines.append([name, str(len(members)), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _score(clips: list[Clip], texts: list[str]) -> str:
    if any(clip.text for clip in clips):
        return f"{error_rate(clips, texts):.2f}"
    return f"{sum(bool(text.strip()) for text in texts)} with text"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+", type=Path, help="JSON Lines with audio, text and duration")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--engines", nargs="+", default=["stapes", "stapes-exact"], metavar="NAME")
    parser.add_argument("--output-dir", type=Path, default=Path(__file__).parent / "results" / "accuracy")
    parser.add_argument("--reuse", action="store_true", help="score saved transcripts where there are any")
    arguments = parser.parse_args()
    engines = create_engines(arguments.model, describe_machine())
    if unknown := [name for name in arguments.engines if name not in engines]:
        parser.error(f"unknown engine {unknown[0]}; choose from {', '.join(engines)}")

    everything: list[Clip] = []
    groups: list[str] = []
    texts: dict[str, list[str]] = {name: [] for name in arguments.engines}
    for manifest in arguments.manifests:
        clips = load_manifest(manifest)
        title = manifest.resolve().parent.name if manifest.stem == "manifest" else manifest.stem
        everything += clips
        groups += [clip.kind or (title if clip.language == "en" else clip.language) for clip in clips]
        for name, found in texts.items():
            saved = arguments.output_dir / f"{Path(arguments.model).name}.{name}.{title}.json"
            if not (arguments.reuse and saved.exists()):
                transcribe(engines[name], clips, saved)
            found += json.loads(saved.read_text(encoding="utf-8")).values()
    print(format_table(everything, groups, texts))


if __name__ == "__main__":
    main()
