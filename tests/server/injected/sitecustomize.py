"""Faults for a real server's child processes. Python imports this when its folder is on PYTHONPATH.

A request's seed names its fault. The folder in FAULTS_FOLDER is how the test and the engine talk.
"""

import ctypes
import os
import resource
import sys
import time
from pathlib import Path

FAULTS = {1001: "exception", 1002: "nan", 1003: "allocation", 1004: "segfault", 1005: "hang", 1006: "pause"}


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang():
    ctypes.PyDLL(None).sleep(3600)  # With the interpreter lock held.


def patch_engine(folder):
    import torch

    from stapes.engine.decoder.model_runner import ModelRunner
    from stapes.engine.decoder.stepper import DecoderStepper

    run, step, cancel = ModelRunner.run, DecoderStepper.step, DecoderStepper.abort

    def faulty_run(self, works):
        for work in works:
            fault = FAULTS.get(work.sequence.request.sampling.seed)
            # First among running neighbours, and from then on every time.
            struck = folder / f"struck-{fault}"
            if not fault or not (struck.exists() or (len(works) > 1 and work.start > 0)):
                continue
            struck.touch()
            if fault == "exception":
                run(self, works)  # After it has written to the pool.
                raise RuntimeError("injected")
            if fault == "allocation":
                torch.empty(1 << 60, dtype=torch.int8)
            if fault == "nan":  # Whole pages, which others will be given later.
                for layer in self._cache.layers:
                    layer[work.sequence.pages + work.sequence.cross_pages] = torch.nan
                if work.start == 0:
                    run(self, [work])
            {"segfault": segfault, "hang": hang, "pause": lambda: time.sleep(0.05)}.get(fault, int)()
        return run(self, works)

    def report(engine):
        (written := folder / f"next-{os.getpid()}").write_text(
            f"{len(engine._sequences)} {engine._limits.pages - engine.scheduler.free_pages}"
        )
        written.replace(folder / "held")

    def gated_step(self):
        gate = folder / "gate"
        if gate.exists() and any(request_id for request_id in self._sequences):
            if len(self._sequences) < int(gate.read_text()):
                self.shared_state.set_running(())
                report(self)
                time.sleep(0.01)
                return []
            gate.unlink()
        reports = step(self)
        report(self)
        return reports

    def reported_cancel(self, *arguments):
        cancel(self, *arguments)
        report(self)

    ModelRunner.run, DecoderStepper.step, DecoderStepper.abort = faulty_run, gated_step, reported_cancel
    if (folder / "no-start").exists():
        os._exit(3)


def patch_decoder():
    from stapes.audio.containers import track

    read_track = track.read_track

    def faulty_read(content, *arguments):
        faults = {b"segfault": segfault, b"hang": hang, b"allocate": lambda: bytearray(1 << 34)}
        faults.get(content.read_at(0, 16), int)()
        return read_track(content, *arguments)

    track.read_track = faulty_read


if "stapes.engine.worker" in sys.orig_argv:
    patch_engine(Path(os.environ["FAULTS_FOLDER"]))
elif "stapes.audio.worker" in sys.orig_argv:
    patch_decoder()
