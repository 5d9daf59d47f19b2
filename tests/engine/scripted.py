"""A model without tensors, which checks what the scheduler hands it."""

from dataclasses import dataclass
from itertools import pairwise

from stapes.engine.decoder.scheduler import Limits
from stapes.engine.decoder.stepper import DecoderStepper, Outcome
from stapes.engine.messages import Failure, GenerateRequest
from stapes.models.prompt import Audio, Tokens
from stapes.ops.pages import slots_of

MAX_LENGTH = 200


@dataclass
class Spec:
    """One encoder row per sample."""

    cross_attention: bool = True
    vocab_size: int = 1000
    hidden_size: int = 16
    max_positions: int = MAX_LENGTH
    window_samples: int = 128

    def audio_rows(self, samples, fold, pauses=None):
        return samples


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


def expected_tokens(request):
    tokens = list(request.prompt[1].ids)
    for _ in range(min(request.max_tokens, MAX_LENGTH - len(tokens))):
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt[1].ids) :]


class ScriptedModel:
    """Reads every sequence back from the pool, so a page handed out twice changes the output."""

    def __init__(self):
        self.pool = {}
        self.steps = []

    def run(self, step):
        self.steps.append(step)
        for item in step:
            sequence = item.sequence
            if item.start == 0:
                self.pool |= dict.fromkeys(slots_of(sequence.cross_pages, 0, sequence.cross_rows), sequence)
            for source, target, start in sequence.copies:
                sources, targets = (
                    slots_of(sequence.beam_pages(i), start, item.start) for i in (source, target)
                )
                self.pool |= {to: self.pool[origin] for origin, to in zip(sources, targets, strict=True)}
            for beam, tokens in enumerate(sequence.beams):
                slots = slots_of(sequence.beam_pages(beam), item.start, item.stop + len(item.draft))
                self.pool |= zip(slots, [*tokens[item.start : item.stop], *item.draft], strict=True)
        outcomes = []
        for item in step:
            sequence = item.sequence
            assert all(
                self.pool[s] is sequence for s in slots_of(sequence.cross_pages, 0, sequence.cross_rows)
            )
            beams = range(len(sequence.beams)) if item.needs_token else ()
            outcomes.append(Outcome([self.offer(self._read(sequence, beam, item.stop)) for beam in beams]))
            drafted = range(item.stop + 1, item.stop + 1 + len(item.draft))
            outcomes[-1].after_draft = [self.offer(self._read(sequence, 0, stop)) for stop in drafted]
        return outcomes

    def offer(self, tokens):
        return [(next_token(tokens), -0.5)]

    def token_times(self, sequence):
        """Stands in for times with what the pool holds for the sequence."""
        return list(pairwise(self._read(sequence, 0, len(sequence.tokens) - 1)))

    def _read(self, sequence, beam, stop):
        return [self.pool[slot] for slot in slots_of(sequence.beam_pages(beam), 0, stop)]


def make_engine(model, pages=100, sequences=8, tokens=512, rows=10**6):
    return DecoderStepper(Spec(), model, Limits(pages, sequences, tokens, rows), MAX_LENGTH)


def request(id, prompt=3, output=5, rows=10, group=0, **fields):
    parts = [Audio(bytes(4 * rows)), Tokens((id,) * prompt)]
    return GenerateRequest(parts, output, group=group, id=id, **fields)


def collect(reports, results):
    for report in reports:
        if isinstance(report, Failure):
            results[report.id] = report
        else:
            results.setdefault(report.id, []).extend(report.tokens)


def drain(engine, results=None):
    """Each request's tokens, or its failure."""
    results = {} if results is None else results
    for _ in range(20000):
        if not engine.busy:
            return results
        collect(engine.step(), results)
    raise AssertionError("the engine makes no progress")
