import signal
import subprocess
import sys

from tests.spoken import DOOR, KEYS

COMMAND = [sys.executable, "-m", "stapes", "transcribe", "--model", "openai/whisper-tiny"]


def transcribe(*arguments, input=b""):
    run = subprocess.run([*COMMAND, *arguments], input=input, capture_output=True, timeout=300)
    return run.returncode, run.stdout.decode(), run.stderr.decode()


def test_text_goes_to_standard_output_and_the_rest_to_standard_error():
    status, output, errors = transcribe(DOOR.path, "-", input=KEYS.path.read_bytes())
    assert (status, output) == (0, f"{DOOR.text}\n{KEYS.text}\n")
    assert "cpu back end with" in errors
    assert "2/2 files, 6.6 s of audio" in errors


def test_a_bad_file_gets_one_line_and_the_others_go_on(tmp_path):
    (tmp_path / "empty.wav").touch()
    status, output, errors = transcribe(tmp_path / "empty.wav", DOOR.path, tmp_path / "[absent].mp3")
    assert (status, output) == (1, f"\n{DOOR.text}\n\n")
    complaints = [line.split(": ")[1] for line in errors.splitlines() if line.startswith("stapes: ")]
    assert complaints == [str(tmp_path / "empty.wav"), str(tmp_path / "[absent].mp3")]
    assert "Traceback" not in errors


def test_ctrl_c_ends_it_while_standard_input_is_still_open():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, DOOR.path, "-"], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()


def test_an_unknown_language_is_one_line():
    status, output, errors = transcribe(DOOR.path, "--language", "xx")
    assert (status, output) == (1, "")
    assert errors.splitlines()[-1].startswith("stapes: this model has no language 'xx'; it knows af, ")
