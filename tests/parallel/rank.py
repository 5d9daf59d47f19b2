"""One of two ranks, which runs the mixed requests on several models in turn and pickles their last outputs.

Importing PyTorch takes longer than all of that, so one pair of these processes serves every family.
"""

import pickle
import sys
from dataclasses import replace

from benchmarks.gpu.ours import run_all
from stapes.config.engine import EngineSettings
from stapes.engine.startup.loader import load_engine
from stapes.engine.startup.placement import claim_placement
from tests.mixed_requests import mixed_requests


def direct_answers(settings, placement=None):
    """A stepper's last outputs for the mixed requests together, and then for the first alone."""
    stepper, _ = load_engine(settings, placement)
    requests = mixed_requests(stepper.spec)
    return [*run_all(stepper, requests), *run_all(stepper, requests[:1])]


if __name__ == "__main__":
    rank, rendezvous_file, *models = sys.argv[1:]
    shards = [replace(EngineSettings.from_json(m), tensor_parallel_size=2, rank=int(rank)) for m in models]
    placement = claim_placement(shards[0], rendezvous_file)
    pickle.dump([direct_answers(settings, placement) for settings in shards], sys.stdout.buffer)
