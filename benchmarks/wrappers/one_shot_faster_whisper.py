"""The shortest faster-whisper script, at its fastest settings. Arguments: model, threads, clip."""

import sys

from benchmarks.wrappers.faster_whisper_model import load_model

if __name__ == "__main__":
    folder, threads, clip = sys.argv[1:]
    model = load_model(folder, int(threads))
    segments, _ = model.transcribe(clip, language="en", beam_size=1, temperature=0, without_timestamps=True)
    print("".join(segment.text for segment in segments))
