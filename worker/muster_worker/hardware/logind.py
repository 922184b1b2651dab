"""Whether systemd-logind deletes a user's shared memory when their last session ends."""

import contextlib
import os
import pwd
import re
from pathlib import Path

# A file hides those of its name in later folders.
_FOLDERS = ("etc/systemd", "run/systemd", "usr/local/lib/systemd", "usr/lib/systemd")
_LAST_SYSTEM_UID = 999
_BOOLEANS = {
    **dict.fromkeys(("1", "yes", "y", "true", "t", "on"), True),
    **dict.fromkeys(("0", "no", "n", "false", "f", "off"), False),
}


def removes_ipc(root: Path, uid: int) -> bool:
    """Root is spared itself, but it asks for the users whose jobs it runs."""
    if not os.path.isdir(root / "run/systemd/seats") or 0 < uid <= _LAST_SYSTEM_UID:
        return False
    with contextlib.suppress(KeyError):
        if uid and os.path.exists(root / "var/lib/systemd/linger" / pwd.getpwuid(uid).pw_name):
            return False
    texts = [_text_of(path) for path in _files(root)]
    # The default is compiled in, and the file that a distribution ships shows it in a comment.
    values = re.findall(r"(?m)^#RemoveIPC=(\w+)$", texts[0])[:1] if texts else []
    for text in texts:
        for section in re.findall(r"(?ms)^\s*\[Login\](.*?)(?=^\s*\[|\Z)", text):
            values += re.findall(r"(?m)^[ \t]*RemoveIPC[ \t]*=[ \t]*(\w+)[ \t]*$", section)
    return next((_BOOLEANS[v] for v in map(str.lower, reversed(values)) if v in _BOOLEANS), True)


def _files(root: Path) -> list[Path]:
    """In the order in which logind reads them."""
    folders = [root / folder for folder in _FOLDERS]
    main = [path for folder in folders if os.path.exists(path := folder / "logind.conf")]
    drop_ins = {p.name: p for f in reversed(folders) for p in f.glob("logind.conf.d/*.conf")}
    return main[:1] + [drop_ins[name] for name in sorted(drop_ins)]


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return ""
