"""Faults for a real server's child processes. Python imports this when its folder is on PYTHONPATH.

A request's seed names its fault in the engine, and an upload's content its fault in the audio decoder.
The test and the engine talk through files in the folder that FAULTS_FOLDER names:

- `gate` holds a number. The engine takes no step until it has that many sequences, and then removes the file.
- `held` is written by the engine: its number of sequences, and of pages in use.
- `struck-<fault>` appears when that fault first strikes. While it exists, the fault strikes at every step.
- `no-start` makes each new engine exit at once.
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


def read_gate(folder):
    """None if there is no gate, or if the test is just writing or removing it."""
    try:
        return int((folder / "gate").read_text())
    except (FileNotFoundError, ValueError):
        return None


def patch_engine(folder, set_attribute=setattr):
    import torch

    from stapes.engine.decoder.model_runner import ModelRunner
    from stapes.engine.decoder.stepper import DecoderStepper

    run, step, abort = ModelRunner.run, DecoderStepper.step, DecoderStepper.abort

    def faulty_run(self, batch):
        for scheduled in batch:
            fault = FAULTS.get(scheduled.sequence.request.sampling.seed)
            # First among running neighbours, and from then on every time.
            struck = folder / f"struck-{fault}"
            if not fault or not (struck.exists() or (len(batch) > 1 and scheduled.start > 0)):
                continue
            struck.touch()
            if fault == "exception":
                run(self, batch)  # After it has written to the pool.
                raise RuntimeError("injected")
            if fault == "allocation":
                torch.empty(1 << 60, dtype=torch.int8)
            if fault == "nan":  # Whole pages, which others will be given later.
                for layer in self._cache.layers:
                    # These bytes are NaN in every type, and in the scales of int8.
                    layer.view(torch.int8)[scheduled.sequence.pages + scheduled.sequence.cross_pages] = -1
                if scheduled.start == 0:
                    run(self, [scheduled])
            if fault == "segfault":
                segfault()
            if fault == "hang":
                hang()
            if fault == "pause":
                time.sleep(0.05)
        return run(self, batch)

    def report(stepper):
        (written := folder / f"next-{os.getpid()}").write_text(
            f"{len(stepper._sequences)} {stepper._limits.pages - stepper.scheduler.free_pages}"
        )
        written.replace(folder / "held")

    def gated_step(self):
        awaited = read_gate(folder)
        if awaited is not None and any(self._sequences):  # The warm-up's id is 0.
            if len(self._sequences) < awaited:
                self.shared_state.set_running(())
                report(self)
                time.sleep(0.01)
                return []
            (folder / "gate").unlink(missing_ok=True)
        reports = step(self)
        report(self)
        return reports

    def reported_abort(self, *arguments):
        abort(self, *arguments)
        report(self)

    set_attribute(ModelRunner, "run", faulty_run)
    set_attribute(DecoderStepper, "step", gated_step)
    set_attribute(DecoderStepper, "abort", reported_abort)


def patch_decoder():
    from stapes.audio.containers import track

    read_track = track.read_track

    def faulty_read(content, *arguments):
        faults = {b"segfault": segfault, b"hang": hang, b"allocate": lambda: bytearray(1 << 34)}
        if fault := faults.get(content.read_at(0, 16)):
            fault()
        return read_track(content, *arguments)

    track.read_track = faulty_read


if "stapes.engine.worker" in sys.orig_argv:
    if Path(os.environ["FAULTS_FOLDER"], "no-start").exists():
        os._exit(3)
    patch_engine(Path(os.environ["FAULTS_FOLDER"]))
elif "stapes.audio.worker" in sys.orig_argv:
    patch_decoder()
