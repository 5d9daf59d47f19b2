"""Run the self-check on the named checkpoints and write the verdicts that ship in the package.

python tools/measure_verdicts.py openai/whisper-{tiny,base,small,medium}
"""

import json
import sys
from dataclasses import asdict

import torch

from stapes.engine import selfcheck, verdicts
from stapes.models.checkpoint import StoredCheckpoint
from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend


def main(models: list[str]) -> None:
    results = {}
    for name in models:
        files = ModelFiles(name)
        family, checkpoint = open_family(files), StoredCheckpoint(files)
        quantised = family.build(checkpoint, make_backend(Precision(torch.float16, int8=True)))
        # A clock that stands still, so that every clip is used on any machine.
        found = selfcheck.measure(family, checkpoint, quantised, clock=lambda: 0.0)
        rounded = {setting: round(value, 5) for setting, value in asdict(found).items()}
        results[verdicts.verdict_key(checkpoint.fingerprint())] = {"model": name, **rounded}
        print(name, rounded)
    verdicts.SHIPPED.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
