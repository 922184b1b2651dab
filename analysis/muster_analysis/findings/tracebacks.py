"""Python tracebacks, untangled from the output of other ranks."""

import re
from dataclasses import dataclass, field

from muster_analysis.findings.lines import Line
from muster_proto.finding_pb2 import Frame

HEADING = "Traceback (most recent call last):"
# An exception's message can run on, and NCCL's gives its reason last.
MESSAGE_LINES = 5
MAX_LINES = 600
# A frame this early in a text is the rest of a traceback whose heading was cut off.
FIRST_LINES = 4

_FRAME = re.compile(r'File\s*"([^"]+)",\s*line\s*(\d{1,9})(?:,\s*in\s*(\S+))?')
_FRAME_START = re.compile(r'\s*File(?: "|\s*$)')
_NAME = re.compile(r"(?:[\w<>]+\.)*(?:_?[A-Z]\w*[a-z]\w*|\w*error|timeout)(?::(?: |$)|\s*$)")
_SURELY_A_NAME = re.compile(r"[\w.]*(?:Error|Exception|Interrupt)(?::|\s*$)")
_ERROR = re.compile(r"(?!nccl)[\w.]*Error: ")
_CHAINED = re.compile(r"\s*(?:During handling of the above|The above exception was the direct)")
_NOT_FATAL = re.compile(r"Exception ignored|--- Logging error ---|Exception in thread")
# How mp.spawn and torchrun's banner introduce a rank's traceback.
_OWNER = re.compile(r"Process (\d{1,6}) terminated with the following|^\s*rank\s+: (\d{1,6}) \(")


@dataclass
class Traceback:
    first: Line
    rank: int | None
    # Python itself printed it and went on.
    ignored: bool
    # The exception in whose handling this one was raised.
    context: "Traceback | None"
    frames: list[Frame] = field(default_factory=list)
    lines: list[str] = field(default_factory=lambda: [HEADING])
    message: str = ""
    message_line: int = 0
    # The lines after the message's first, which may or may not belong to it.
    sequel: list[str] = field(default_factory=list)
    last_line: int = 0


class _Reader:
    """Follows one traceback, line by line."""

    def __init__(self, traceback: Traceback, lead: str, headless: bool = False) -> None:
        self.traceback = traceback
        # Text before the heading may be a prefix of every line, with a changing time in it.
        self.lead = lead
        self._shape = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", lead[-200:]))))
        self._headless = headless
        self._frame_indent = 0
        self._wrapped_frame = ""
        self._over = False

    def take(self, line: Line) -> None:
        lead = self._shape.match(line.body) if self.lead.strip() else None
        body = line.body[lead.end() :] if lead else line.body
        traceback = self.traceback
        if traceback.message:
            self._over = (
                self._over
                or len(traceback.sequel) == MESSAGE_LINES
                or line.begins_message
                or bool(_ERROR.match(body))
            )
            if not self._over:
                traceback.sequel.append(body)
                traceback.last_line = line.number
            return
        traceback.lines.append(body)
        del traceback.lines[1:-MAX_LINES]
        indent, words = len(body) - len(body.lstrip()), body.strip()
        if _FRAME_START.match(body):
            self._frame_indent, self._wrapped_frame = indent, ""
        elif self._is_message(words, indent):
            traceback.message = words
            traceback.message_line = traceback.last_line = line.number
            return
        elif not self._wrapped_frame:
            return
        self._wrapped_frame = (self._wrapped_frame + words)[:1000]
        if frame := _FRAME.match(self._wrapped_frame):
            traceback.frames.append(Frame(file=frame[1], line=int(frame[2]), function=frame[3]))
            del traceback.frames[:-MAX_LINES]
            self._wrapped_frame = ""

    def awaits_rest(self, line: Line) -> bool:
        """Whether this could be the rest of a wrapped frame or message, which has no prefix."""
        if line.speaker or line.timed or not self.traceback.first.speaker:
            return False
        return bool(self._wrapped_frame) or line.number == self.traceback.last_line + 1

    def _is_message(self, words: str, indent: int) -> bool:
        if self._headless:
            return bool(_ERROR.match(words))
        # Indentation tells a message from source code, but a paste can lose it.
        if indent < self._frame_indent:
            return bool(_NAME.match(words))
        return indent == self._frame_indent and bool(_SURELY_A_NAME.match(words))


def read_tracebacks(lines: list[Line]) -> list[Traceback]:
    """In the order in which they began. One that was cut short has no message."""
    begun: list[Traceback] = []
    readers: dict[str, list[_Reader]] = {}
    before: dict[str, str] = {}
    owner: int | None = None
    latest: _Reader | None = None
    for place, line in enumerate(lines):
        own = readers.get(line.speaker, [])
        lead, heading, _ = line.body.partition(HEADING)
        if heading:
            previous = before.get(line.speaker, "")
            context = own[-1].traceback if own and _CHAINED.match(previous) else None
            ignored = context.ignored if context else bool(_NOT_FATAL.search(previous))
            rank = owner if line.rank is None else line.rank
            begun.append(Traceback(line, context.rank if context else rank, ignored, context))
            # A loader's worker has its traceback quoted inside the rank's message.
            if lead.strip() == "Original" and own:
                begun[-1].context, begun[-1].rank = own[-1].traceback, own[-1].traceback.rank
            others = [r for r in own if r.lead != lead and not r.traceback.message]
            readers[line.speaker] = [*others[-64:], _Reader(begun[-1], lead)]
            owner = None
        elif named := _OWNER.search(line.body):
            owner = int(named[1] or named[2])
        elif line.body.lstrip().startswith("====="):
            owner = None
        elif latest and latest.awaits_rest(line):
            latest.take(line)
        elif not own and _lacks_heading(line, place):
            begun.append(Traceback(line, line.rank, False, None))
            latest = _Reader(begun[-1], "", headless=True)
            readers[line.speaker] = [latest]
            latest.take(line)
        elif own:
            led = (r for r in reversed(own) if r.lead and line.body.startswith(r.lead))
            latest = next(led, own[-1])
            latest.take(line)
        before[line.speaker] = line.body
    return begun


def _lacks_heading(line: Line, place: int) -> bool:
    if place < FIRST_LINES and _FRAME_START.match(line.body):
        return True
    return bool(line.speaker and line.rank is not None and _ERROR.match(line.body))
