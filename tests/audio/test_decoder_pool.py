import asyncio
import io
import os
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from stapes.audio.containers.selection import TrackChoice
from stapes.audio.decoder_pool import DecoderPool, pool_for
from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits
from stapes.errors import EngineError, InvalidRequestError, StartupError
from tests.audio.media import beep_times, beeps, encode, movie, samples_of, wav

PCM = np.arange(-8000, 8000).astype(np.int16)


def with_pool(scenario, **options):
    async def main():
        pool = DecoderPool(**options)
        await pool.start()
        try:
            await asyncio.wait_for(scenario(pool), 60)
        finally:
            await pool.close()

    asyncio.run(main())


async def decodes(pool):
    return np.array_equal(samples_of(await pool.decode(io.BytesIO(wav(PCM)))), PCM / 32768)


async def start_long_request(pool, path):
    """A request that its worker has accepted and cannot finish soon, with that worker's process."""
    with path.open("wb") as file:
        file.write(wav(PCM, rate=44100)[:40] + b"\xff" * 4)
        file.truncate(2**32)  # Sparse: half a day of silence that takes no room.
    worker = pool._workers[0]
    submit, accepted = worker.submit, asyncio.Event()

    async def watched_submit(*files):
        if await submit(*files):
            accepted.set()
            return True
        return False

    async def request():
        with path.open("rb") as file:
            return await pool.decode(file)

    worker.submit = watched_submit
    task = asyncio.create_task(request())
    await accepted.wait()
    return task, worker._process


def test_requests_share_workers_and_fail_alone():
    async def scenario(pool):
        with tempfile.SpooledTemporaryFile(max_size=2**20) as upload:
            upload.write(wav(PCM)[:20044])
            others = [io.BytesIO(data) for data in (b"", wav(np.tile(PCM, 3)))]
            cut, empty, long, *good = await asyncio.gather(
                *map(pool.decode, [upload, *others]), decodes(pool), decodes(pool), return_exceptions=True
            )
            assert not upload.closed
        assert "cut short" in cut.warnings[0]
        assert np.array_equal(samples_of(cut), PCM[:10000] / 32768)
        assert (type(empty), empty.param, str(empty)) == (InvalidRequestError, "file", "the file is empty")
        assert "limit of 2 seconds" in str(long)
        assert good == [True, True]

        descriptors = len(os.listdir("/dev/fd"))
        with pytest.raises(InvalidRequestError):
            await pool.decode(io.BytesIO(b"junk"))
        assert await decodes(pool)
        assert len(os.listdir("/dev/fd")) <= descriptors

    with_pool(scenario, limits=RequestLimits(max_audio_seconds=2))


def test_a_worker_is_told_the_track_and_reports_the_gaps():
    dubbed = encode("matroska", "flac", beeps(2, [0.5]), beeps(2, [1]), tags=("ger", "eng"))
    late = movie(("matroska", "mpeg4", "flac", 16000), beeps(1, [0.5]), place=lambda time: time + 20)

    async def scenario(pool):
        english = await pool.decode(io.BytesIO(dubbed), track=TrackChoice(languages=("en",)))
        assert beep_times(english) == pytest.approx([1], abs=0.01)
        recording = await pool.decode(io.BytesIO(late))
        assert recording.num_stored < 7 * 16000
        assert beep_times(recording) == pytest.approx([20.5], abs=0.01)

    with_pool(scenario)


def test_a_crash_costs_only_its_request(tmp_path):
    async def scenario(pool):
        task, process = await start_long_request(pool, tmp_path / "long.wav")
        waiting = asyncio.create_task(decodes(pool))
        process.kill()
        with pytest.raises(InvalidRequestError, match="crashed"):
            await task
        assert await waiting

    with_pool(scenario, size=1)


def test_death_while_idle_costs_no_request():
    async def scenario(pool):
        pool._workers[0]._process.kill()
        assert await decodes(pool)

    with_pool(scenario, size=1)


def test_cancelling_and_closing_stop_the_work(tmp_path):
    async def scenario(pool):
        task, process = await start_long_request(pool, tmp_path / "long.wav")
        task.cancel()
        assert await asyncio.to_thread(process.wait, 30) == -signal.SIGKILL
        assert await decodes(pool)

        task, process = await start_long_request(pool, tmp_path / "long.wav")
        await pool.close()
        assert process.returncode == -signal.SIGKILL
        for request in (task, decodes(pool)):
            with pytest.raises(EngineError, match="not running"):
                await request

    with_pool(scenario, size=1)


def test_a_busy_worker_exits_with_its_parent(tmp_path):
    code = (
        "import os, pathlib, sys\n"
        "from tests.audio.test_decoder_pool import start_long_request, with_pool\n"
        "async def scenario(pool):\n"
        "    await start_long_request(pool, pathlib.Path(sys.argv[1]))\n"
        "    os._exit(7)\n"
        "with_pool(scenario, size=1)\n"
    )
    root = os.path.join(os.path.dirname(__file__), "..", "..")
    # The worker inherits standard error, so the pipe ends only once it has gone too.
    command = [sys.executable, "-c", code, tmp_path / "long.wav"]
    result = subprocess.run(command, cwd=root, stderr=subprocess.PIPE, timeout=20)
    assert (result.returncode, result.stderr) == (7, b"")


def test_missing_pyav_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "av.py").write_text("raise ImportError('no such library')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(StartupError, match=r"PyAV.*no such library.*pip install"):
        asyncio.run(DecoderPool(1).start())


@pytest.mark.parametrize(("policy", "order"), [("priority", [0, 2, 1]), ("fcfs", [0, 1, 2])])
def test_waiting_files_follow_the_scheduling_policy(policy, order, monkeypatch):
    monkeypatch.setattr("stapes.audio.decoder_pool.usable_cores", lambda: 1)
    pool, started = pool_for(EngineSettings(scheduling_policy=policy), RequestLimits()), []
    files = [io.BytesIO(bytes(size)) for size in (1, 3 << 20, 1)]

    async def decode(file, request):
        started.append(files.index(file))
        pool._slots.release()

    async def all_at_once():
        await asyncio.gather(*map(pool.decode, files))

    monkeypatch.setattr(pool, "_decode", decode)
    asyncio.run(all_at_once())
    assert started == order


def test_a_short_file_does_not_wait_for_a_long_one(tmp_path):
    async def scenario(pool):
        task, _ = await start_long_request(pool, tmp_path / "long.wav")
        assert await decodes(pool)
        assert not task.done()
        task.cancel()
        await asyncio.wait(pool._jobs)
        assert len(pool._workers) == 1
        assert await asyncio.gather(decodes(pool), decodes(pool)) == [True, True]

    with_pool(scenario, size=1)
