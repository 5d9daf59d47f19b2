"""The commands, and what each one's help begins with."""

from typing import NamedTuple


class Command(NamedTuple):
    # It has `add_arguments` and `run`. Only the command that runs is imported, so that none waits for the
    # libraries of another.
    module: str
    summary: str
    usage: str = ""
    examples: tuple[str, ...] = ()  # each without the program's name
    common: tuple[str, ...] = ()  # flags that the help takes out of their groups, and shows first


COMMANDS = {
    "serve": Command(
        "serve",
        "Serve a model over an OpenAI-compatible HTTP API, with a web page.",
        "[MODEL] [flags]",
        (
            "serve                           # whisper-small, at http://127.0.0.1:8000",
            "serve turbo --port 9000",
            "serve parakeet --host 0.0.0.0 --api-key SECRET",
        ),
        ("--host", "--port", "--language", "--data-dir", "--api-key", "--device"),
    ),
    "transcribe": Command(
        "transcribe",
        "Transcribe audio or video files, to standard output or to files.",
        "FILE [FILE ...] [flags]",
        (
            "transcribe meeting.m4a",
            "transcribe talk.mp4 -o talk.srt --model turbo",
            "transcribe recordings/ -o texts/ --speakers --language de",
        ),
        ("--speakers", "--language", "--hotwords", "--model", "--device"),
    ),
    "render": Command(
        "render",
        "Turn a saved verbose_json into any other format, without a model.",
        "FILE [FILE ...] [flags]",
        (
            "render talk.json -o talk.srt",
            "render talk.json --format vtt --max-line-width 32",
            "render call.json --speaker-names Ann,Bo",
        ),
    ),
    "batch": Command(
        "batch",
        "Transcribe a folder or a manifest into rows. Run it again to resume.",
        "INPUT -o FILE [flags]",
        (
            "batch recordings/ -o rows.jsonl",
            "batch manifest.jsonl -o rows.parquet --model turbo --word-times",
            "batch /shared/calls -o rows.jsonl --ray-address auto    # on a cluster",
        ),
        ("--speakers", "--language", "--model", "--device"),
    ),
    "bench serve": Command(
        "bench",
        "Measure the speed and error rate of any OpenAI-compatible server.",
        "--dataset-path PATH [flags]",
        (
            "bench serve --dataset-path recordings/ --num-prompts 32",
            "bench serve --dataset-path clips.jsonl --max-concurrency 8 --save-result",
        ),
        ("--base-url", "--model", "--dataset-path", "--num-prompts", "--max-concurrency", "--save-result"),
    ),
    "collect-env": Command(
        "collect_env",
        "Print what a bug report needs to say about this installation.",
        examples=("collect-env > environment.txt",),
    ),
}
FIRST_EXAMPLES = ("transcribe meeting.m4a", "serve", "transcribe --help")


def introduction(summary: str, examples: tuple[str, ...]) -> str:
    return f"{summary}\n\nexamples:\n" + "\n".join(f"  stapes {example}" for example in examples)
