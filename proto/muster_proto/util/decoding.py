"""Bytes as text, however they were saved."""

import codecs
import itertools
from collections.abc import Iterable, Iterator

# For what programs wrote. A stray byte there is a character torn between two writers, and NULs are
# what a crash left, so neither may change how the rest is read.
OF_LOGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
_OF_EDITORS = (*OF_LOGS, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252")


def decode_stream(chunks: Iterable[bytes], encodings: Iterable[str]) -> Iterator[str]:
    """In whichever of the encodings the first chunk shows."""
    import chardet  # on demand, since most commands read nobody's file

    chunks = iter(chunks)
    first = next(chunks, b"")
    sample = first + first[:4]  # or a last "é" in Windows-1252 passes for UTF-8 that was cut short
    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=encodings, no_match_encoding=None
    )
    return codecs.iterdecode(
        itertools.chain([first], chunks), found["encoding"] or "utf-8", "replace"
    )


def decode(raw: bytes) -> str:
    """A whole file, which someone may have typed or pasted."""
    return "".join(decode_stream([raw], _OF_EDITORS)).rstrip("\x1a")  # DOS's end of a file
