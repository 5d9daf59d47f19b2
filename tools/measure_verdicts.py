"""Run the self-check on the named checkpoints and update the verdicts that ship in the package.

python tools/measure_verdicts.py tiny base small medium turbo parakeet
"""

import json
import sys
from dataclasses import asdict

import torch

from stapes.engine.startup import padding_check, self_check, transducer_loader
from stapes.models.checkpoint import StoredCheckpoint
from stapes.models.files import ModelFiles
from stapes.models.interfaces import is_transducer
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend


def main(models: list[str]) -> None:
    # Those of other checkpoints stay, unless the numerics have changed since.
    current = self_check.verdict_key("")
    results = {k: v for k, v in json.loads(self_check.SHIPPED.read_bytes()).items() if k.startswith(current)}
    for name in models:
        files = ModelFiles(name)
        family, checkpoint = open_family(files), StoredCheckpoint(files)
        ops = make_backend(Precision(torch.float16, int8=True))
        quantised = family.build(checkpoint, ops)
        measure = transducer_loader.measure if is_transducer(family) else self_check.measure
        found = measure(family, checkpoint, quantised)
        rounded = {setting: round(value, 5) for setting, value in asdict(found).items()}
        if family.folds:
            rounded |= asdict(
                padding_check.measure(family, quantised, ops, self_check.int8_cache_dtype(family))
            )
        entry = {"model": files.name, "config": self_check.config_digest(family), **rounded}
        results[self_check.verdict_key(checkpoint.fingerprint())] = entry
        print(name, rounded)
    self_check.SHIPPED.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
