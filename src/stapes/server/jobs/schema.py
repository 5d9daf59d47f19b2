"""The tables of the jobs' database. docs/jobs.md describes them."""

import sqlite3
from unicodedata import normalize

from stapes.errors import UnavailableError

UNFINISHED = "status IN ('queued', 'running')"

_FORMAT = 1
_TABLES = f"""
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
    status TEXT NOT NULL, model TEXT NOT NULL, model_name TEXT NOT NULL, filename TEXT NOT NULL,
    bytes INTEGER NOT NULL, priority INTEGER NOT NULL, reply TEXT NOT NULL,
    created_at REAL NOT NULL, finished_at REAL, retention REAL, expires_at REAL,
    duration REAL, progress REAL NOT NULL DEFAULT 0, error TEXT,
    title TEXT, revision INTEGER NOT NULL DEFAULT 0, estimated_end REAL, audio_track INTEGER
);
CREATE TABLE forms (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, fields TEXT NOT NULL);
CREATE TABLE results (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, transcript BLOB NOT NULL);
CREATE TABLE editions (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, edition BLOB NOT NULL);
CREATE TABLE texts (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, text TEXT NOT NULL);
CREATE TABLE windows (
    job INTEGER REFERENCES jobs ON DELETE CASCADE, channel INTEGER, position INTEGER, window BLOB NOT NULL,
    PRIMARY KEY (job, channel, position)
);
CREATE TABLE secrets (tickets BLOB NOT NULL);
INSERT INTO secrets VALUES (randomblob(32));
CREATE TABLE totals (jobs INTEGER NOT NULL, bytes INTEGER NOT NULL);
INSERT INTO totals VALUES (0, 0);
CREATE TRIGGER added AFTER INSERT ON jobs
    BEGIN UPDATE totals SET jobs = jobs + 1, bytes = bytes + new.bytes; END;
CREATE TRIGGER removed AFTER DELETE ON jobs
    BEGIN UPDATE totals SET jobs = jobs - (old.status != 'cancelled'), bytes = bytes - old.bytes; END;
CREATE TRIGGER cancelled AFTER UPDATE OF status ON jobs WHEN new.status = 'cancelled'
    BEGIN UPDATE totals SET jobs = jobs - 1; END;
CREATE TRIGGER resized AFTER UPDATE OF bytes ON jobs
    BEGIN UPDATE totals SET bytes = bytes + new.bytes - old.bytes; END;
CREATE INDEX listing ON jobs (owner, id);
CREATE INDEX queue ON jobs (model, owner, priority, number) WHERE {UNFINISHED};
CREATE INDEX expiry ON jobs (expires_at) WHERE expires_at IS NOT NULL;
"""


def searchable(text: str) -> str:
    """The form in which a search compares text: without case, and with plain single spaces."""
    return " ".join(normalize("NFKC", text).casefold().split())


def prepare(db: sqlite3.Connection) -> None:
    """Set up a new connection, and give a new database its tables."""
    [version] = db.execute("PRAGMA user_version").fetchone()
    if version > _FORMAT:
        db.close()
        raise UnavailableError(f"the jobs have format {version}, which needs a newer release of Stapes")
    db.create_function("searchable", 1, searchable)
    # Deleted text is overwritten, and the rollback journal, unlike a write-ahead log, keeps no copy.
    db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA; PRAGMA foreign_keys = ON")
    if not version:
        db.execute("PRAGMA auto_vacuum = FULL")
        db.executescript(f"BEGIN; {_TABLES} PRAGMA user_version = {_FORMAT}; COMMIT")
