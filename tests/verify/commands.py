"""Calls `torchrl-ref` in a folder. Another process can import this without the tests."""

import contextlib
import io

from torchrl_modules_ref import cli


def run_command(folder, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main([*arguments])
    return status, out.getvalue(), err.getvalue()
