"""Takes local paths and the names of users and hosts out of what may be published."""

import contextlib
import getpass
import platform
import re
from collections.abc import Iterable
from pathlib import Path

# A folder's name may hold spaces, quotes and brackets, so nothing shows where a path ends. It is
# taken to reach the end of the text, or the name of a test.
PATH = re.compile(
    r"""
    (?: (?<![\w./]) (?<!http:) (?<!https:) (?<!<path>)
        (?: /+ (?=[^\s/\]])
          | (?: [A-Za-z]: | ~[\w.-]{0,64} | \.\.? ) [\\/]
          | \\{2,4} [\w.$?-]{1,255} \\                # a Windows share
        )
      | (?<=-[ILo]) /                                 # a compiler's option
      | (?<![^\W_]) (?:home|Users) [\\/]              # from pytest, when its root is /
    )
    .*? (?= /[\w-]{1,255}\.py:: | :: | [\])'"]{0,4}\Z )
    """,
    re.VERBOSE | re.DOTALL,
)
ADDRESS = re.compile(
    r"(?<![\w.+-])(?:[\w.+-]+@[A-Za-z][\w.-]*"  # user@host
    r"|(?:\d{1,3}\.){3}\d{1,3}(?![\w.])"
    r"|[\w-]+(?:\.[\w-]+)+(?<!\.py)(?<!\.cpp)(?<=[a-z]):\d{2,5}\b)"  # host.domain:port
)
RELEASE = re.compile(r"[\d.]+")  # with four numbers, it looks like an address
# What follows the + of a version is the builder's to choose. These parts name no one.
BUILD = re.compile(r"cpu|xpu|(?:cu|rocm)?\d+|(?:g|git)?[0-9a-f]{7,40}")


def anonymous(text: str, hosts: Iterable[str] = ()) -> str:
    """Also takes out the names in ``hosts``, for text from another machine."""
    text = ADDRESS.sub("<host>", PATH.sub("<path>", text))
    names = dict.fromkeys(_users(), "<user>")
    for host in (platform.node(), *hosts):
        for name in (host, host.partition(".")[0]):
            names |= dict.fromkeys((name, name.lower()), "<host>")
    choices = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True)))
    whole_word = rf"(?<![^\W_])(?:(?<!<)|(?!(?:user|host|path)>))(?:{choices})(?![^\W_])"
    return re.sub(whole_word, lambda found: names[found[0]], text) if choices else text


def public_version(version: str) -> str:
    release, plus, build = version.partition("+")
    if plus and not all(map(BUILD.fullmatch, build.split("."))):
        build = "local"
    return (release if RELEASE.fullmatch(release) else anonymous(release)) + plus + build


def _users() -> list[str]:
    names = []
    for name in (getpass.getuser, lambda: Path.home().name):
        with contextlib.suppress(KeyError, OSError, RuntimeError):  # a container's user has none
            names.append(name())
    return names
