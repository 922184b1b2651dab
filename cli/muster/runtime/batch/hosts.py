"""Lists of hosts, as Slurm writes them and as people save them."""

import re
from collections.abc import Iterator

from muster.errors import BadInput
from muster_proto.util.decoding import decode
from muster_proto.util.files import FileError, read_whole

MAX_HOSTS = 10_000
# A file may name a host once for each of its slots.
MAX_MENTIONS = 100_000
MAX_BYTES = 4 << 20

# It must not pass for one of ssh's options.
_HOST = re.compile(
    r"(?:\w[\w.-]{0,255}@)?(?:\w[\w.-]{0,252}|[0-9a-fA-F]{0,4}:[0-9a-fA-F]{0,4}:[0-9a-fA-F:.]{0,40})",
    re.ASCII,
)
_ITEM = re.compile(r"(?:[^,\s\[]+|\[[^\]]*\]?)+")


def expand(hostlist: str) -> list[str]:
    """Such as "a,gpu[01-03,7]". Raises ValueError."""
    hosts = []
    for host in (host for item in _ITEM.finditer(hostlist) for host in _expand_item(item[0])):
        if not _HOST.fullmatch(host):
            raise ValueError(f"'{host[:60]}' is not a host's name or address")
        hosts.append(host)
        if len(hosts) > MAX_HOSTS:
            raise ValueError(f"that is more than {MAX_HOSTS} hosts")
    return hosts


def _expand_item(item: str) -> Iterator[str]:
    match = re.search(r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]", item, re.ASCII)
    if not match or len(item) > 100_000 or item.count("[") > 8:
        yield item
        return
    for span in match[1].split(","):
        low, _, high = span.partition("-")
        if int(high or low) < int(low):
            raise ValueError(f"the range {span} in '{item[:60]}' must rise")
        for number in range(int(low), int(high or low) + 1):
            yield from _expand_item(
                f"{item[: match.start()]}{number:0{len(low)}}{item[match.end() :]}"
            )


def lines_of(path: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that is neither empty nor a comment."""
    try:
        raw = read_whole(path, MAX_BYTES)
    except FileError as error:
        raise BadInput(str(error)) from error
    for number, line in enumerate(decode(raw).splitlines(), 1):
        if words := line.partition("#")[0].replace("\ufeff", "").split():
            yield number, re.sub(" ?= ?", "=", " ".join(words)).split()


def read_hostfile(path: str) -> dict[str, int | None]:
    """Each host and its slots, from lines such as `a`, `a:4` and `a slots=4`."""
    hosts: dict[str, int | None] = {}
    mentions = 0
    for number, (first, *rest) in lines_of(path):
        if match := re.fullmatch(r"([^:]+):(\d+)", first):
            first, rest = match[1], [f"slots={match[2]}", *rest]
        slots = None
        try:
            for word in rest:
                if match := re.fullmatch(r"slots=([1-9]\d{0,3})", word, re.ASCII):
                    slots = int(match[1])
                elif not re.fullmatch(r"max[-_]slots=\d+", word):
                    raise ValueError(f"'{word[:60]}' is not slots=N; put one host on each line")
            for host in expand(first):
                hosts[host] = hosts.get(host) or slots
                mentions += 1
            if len(hosts) > MAX_HOSTS:
                raise ValueError(f"that makes more than {MAX_HOSTS} hosts")
            if mentions > MAX_MENTIONS:
                raise ValueError(f"hosts are named more than {MAX_MENTIONS} times; name each once")
        except ValueError as error:
            raise BadInput(f"{path}:{number}: {error}") from error
    if not hosts:
        raise BadInput(f"{path} names no host")
    return hosts


def same_host(one: str, other: str) -> bool:
    """Schedulers mix short names with full ones."""
    one, other = one.lower(), other.lower()
    return one == other or one.startswith(f"{other}.") or other.startswith(f"{one}.")
