"""Tickets that open one job's recording for a while. A browser's player cannot send an API key."""

import hmac
import time

_LIFETIME_SECONDS = 6 * 3600


def make_ticket(secret: bytes, job_id: str) -> str:
    claim = f"{job_id}.{int(time.time()) + _LIFETIME_SECONDS}"
    return f"{claim}.{_signature(secret, claim)}"


def job_id_of(secret: bytes, ticket: str) -> str | None:
    """None if the ticket is not ours, or has expired."""
    claim, _, signature = ticket.rpartition(".")
    if not hmac.compare_digest(signature.encode(), _signature(secret, claim).encode()):
        return None
    job_id, _, expiry = claim.partition(".")
    return job_id if int(expiry) > time.time() else None


def _signature(secret: bytes, claim: str) -> str:
    return hmac.new(secret, claim.encode(), "sha256").hexdigest()
