"""The shortest faster-whisper script, at its fastest settings. Arguments: model, threads, clip."""

import sys

from benchmarks.wrappers.without_converters import hide_converters

if __name__ == "__main__":
    hide_converters()
    from faster_whisper import WhisperModel

    folder, threads, clip = sys.argv[1:]
    model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=int(threads))
    segments, _ = model.transcribe(clip, language="en", beam_size=1, temperature=0, without_timestamps=True)
    print("".join(segment.text for segment in segments))
