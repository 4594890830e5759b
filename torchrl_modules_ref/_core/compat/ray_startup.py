"""Keeps a new Ray on this machine, which its public options cannot."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def confined_to_loopback(with_dashboard: bool) -> Iterator[None]:
    """A Ray that starts inside this block listens on loopback, and sends no usage statistics."""
    with contextlib.ExitStack() as changes:
        changes.enter_context(mock.patch.dict(os.environ, SETTINGS))
        changes.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        if not with_dashboard:
            # That server asks the clouds' metadata addresses where it is, even with statistics off.
            changes.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        yield
