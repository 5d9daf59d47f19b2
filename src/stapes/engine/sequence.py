"""A request's state inside the engine."""

from stapes.engine.messages import Progress, Request
from stapes.errors import InvalidRequestError
from stapes.models.family import ModelSpec
from stapes.models.prompt import Audio, Choice, Embeddings, Tokens


class Sequence:
    def __init__(self, request: Request, spec: ModelSpec) -> None:
        self.request = request
        # One entry per position. None where there is no token id: audio, embeddings, an open choice.
        self.tokens: list[int | None] = []
        self.inserts: dict[range, Audio | Embeddings] = {}
        self.open_choices: dict[int, Choice] = {}
        self.clips = [part for part in request.prompt if isinstance(part, Audio)]
        self.encoder_rows = 0
        for part in request.prompt:
            match part:
                case Tokens(ids):
                    self.tokens += ids
                case Choice():
                    self.open_choices[len(self.tokens)] = part
                    self.tokens.append(None)
                case Embeddings():
                    self._insert(part, len(part.rows))
                case Audio():
                    rows = spec.audio_rows(len(part.samples), part.fold)
                    self.encoder_rows += rows
                    if not spec.cross_attention:
                        self._insert(part, rows)
        self.cross_rows = self.encoder_rows if spec.cross_attention else 0
        if not self.tokens or 0 in self.open_choices:
            raise InvalidRequestError("the prompt must begin with tokens or embeddings", param="prompt")
        self.prompt_length = len(self.tokens)
        self.tokens += request.forced

        self.computed = 0  # positions whose keys and values are in the pool
        self.pages: list[int] = []
        self.cross_pages: list[int] = []
        self.unreported = Progress(request.id)

    def _insert(self, part: Audio | Embeddings, rows: int) -> None:
        self.inserts[range(len(self.tokens), len(self.tokens) + rows)] = part
        self.tokens += [None] * rows

    @property
    def known(self) -> int:
        """How many positions can be computed before the model must supply the next."""
        return min(self.open_choices, default=len(self.tokens))

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def accept(self, token: int, logprob: float, max_length: int) -> None:
        """Take the model's token for position `known`."""
        progress = self.unreported
        if self.open_choices:
            position = self.known
            del self.open_choices[position]
            self.tokens[position] = token
            progress.choices.append(token)
            return
        self.tokens.append(token)
        progress.tokens.append(token)
        progress.logprobs.append(logprob)
        if token in self.request.stop_tokens:
            progress.finish = "stop"
        elif self.generated >= self.request.max_tokens or len(self.tokens) >= max_length:
            progress.finish = "length"

    def take_report(self) -> Progress | None:
        progress = self.unreported
        if progress.finish or progress.choices or len(progress.tokens) >= self.request.tokens_per_report:
            self.unreported = Progress(self.request.id)
            return progress
        return None
