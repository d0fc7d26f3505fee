"""No control character in a file or a name reaches the terminal."""

import logging
import subprocess
import sys
import tomllib

from support.commands import tabir
from tabir.cli.logs import start_logging

# Sets the window's title, clears the screen by an 8-bit code, and reverses what follows.
CODES = "\x1b]0;x\x07\x9b2J\u202e"
SHOWN = r"\u001b]0;x\u0007\u009b2J\u202e"


def is_clean(text):
    return text.replace("\n", "").isprintable()


def test_init_escapes_what_it_prints_and_writes_and_the_names_stay_the_same(tmp_path):
    rows = "".join(f"{'ab'[row % 2]}{CODES},,{'ny'[row % 2]}\n" for row in range(40))
    (data := tmp_path / f"t{CODES}.csv").write_text(f"kind{CODES},empty{CODES},y{CODES}\n{rows}")
    result = tabir("init", tmp_path / "study", "--data", data, "--label", f"y{CODES}")
    refusal = tabir("init", tmp_path / "other", "--data", data, "--label", "z")
    job, schema = ((tmp_path / "study" / name).read_text() for name in ("job.toml", "schema.toml"))

    assert f"empty{SHOWN}: left out" in result.out and f"t{SHOWN}.csv has no column" in refusal.err
    assert all(map(is_clean, [result.out, result.err, refusal.err, job, schema]))
    assert tomllib.loads(schema)["columns"][f"kind{CODES}"]["values"] == [f"a{CODES}", f"b{CODES}"]


def test_a_log_line_is_escaped_and_other_scripts_are_not(capsys):
    start_logging(logging.INFO)
    logging.getLogger("tabir_client").warning("%s says %s", "می\u200cرود", CODES + "\r")

    assert capsys.readouterr().err == f"می\u200cرود says {SHOWN}\\u000d\n"


def test_a_usage_error_is_escaped():
    result = tabir("status", "run", f"extra{CODES}")
    assert (result.status, is_clean(result.err), "u001b" in result.err) == (2, True, True)


def test_a_traceback_is_escaped_and_so_are_a_programs_logs_and_errors():
    program = f"""
import logging
from tabir.cli.terminal import reporting
from tabir_core.errors import InputError
from tabir_core.text import escape_log_messages
escape_log_messages()
logging.getLogger("tabir_core.data").warning("%s", {CODES!a})
logging.warning("%s", InputError({CODES!a}))
with reporting():
    raise ValueError(bytes.fromhex("{CODES.encode().hex()}").decode())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert (done.returncode, is_clean(done.stderr), done.stderr.count(SHOWN)) == (1, True, 3)
