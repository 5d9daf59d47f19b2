import psutil

from stapes.cli.main import main
from stapes.engine import launch


def engines():
    return [child for child in psutil.Process().children() if launch.WORKER in child.cmdline()]


def test_the_spare_process_is_taken_once_and_then_outlives_its_block():
    before = engines()
    with launch.spare_process():
        [spare] = set(engines()) - set(before)
        first, second = launch.take_process(), launch.take_process()
    assert first.process.pid == spare.pid != second.process.pid
    for each in (first, second):
        each.connection.close()  # Without settings, it ends by itself.
        assert each.process.wait(60) == 0


def test_a_refused_command_leaves_no_process(tmp_path):
    before = engines()
    assert main(["serve", str(tmp_path / "missing"), "--port", "0"]) == 1
    assert engines() == before
