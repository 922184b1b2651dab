"""The output of NVIDIA's p2pBandwidthLatencyTest, old and new.

A pair is judged only against itself with P2P off. The test never compares the bytes that it
copies, and it prints a matrix only when all of it is measured, so a bare heading marks a stall.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from muster_analysis.diagnose.reading import BANDWIDTH, Reading, Stall
from muster_analysis.findings.lines import Text
from muster_proto import hardware_pb2 as hw
from muster_proto.links import SLOW_RATIO

LANDMARKS = {r"P2P Connectivity Matrix": 4, r"directional P2P=(?:En|Dis)abled Bandwidth": 4}

# Latencies scatter far more than speeds. A broken pair takes thousands of times longer.
SLOW_LATENCY_FACTOR = 100
# Cells have two decimals, so a true speed can be this much higher.
ROUNDING_GBPS = 0.005
MAX_GPUS = 100

_HEADING = re.compile(
    r"""
      (?P<title>P2P\s+\(Peer-to-Peer\)\s+GPU\s+Bandwidth\s+Latency\s+Test)
    | P2P\s+(?P<connectivity>Connectivity)\s+Matrix
    | (?:(?P<ways>Uni|Bi)directional\s+)?P2P=(?P<p2p>En|Dis)abled\s+(?P<measure>Bandwidth|Latency)
      \s+(?:\(P2P\s+(?P<verb>Writes|Reads)\)\s+)?Matrix(?:\s*\((?:GB/s|us)\))?
    """,
    re.VERBOSE,
)
_DEVICE = re.compile(
    r"Device:\s*(\d\d?),\s*([^,]{1,80}),\s*pciBusID:\s*([\da-f]{1,2}),"
    r"\s*pciDeviceID:\s*([\da-f]{1,2}),\s*pciDomainID:\s*([\da-f]{1,8})"
)
_ACCESS = re.compile(r"Device=(\d\d?)\s+(CAN|CANNOT)\s+Access\s+Peer\s+Device=(\d\d?)")
_CORNER = re.compile(r"D\\*D|GPU")
_DECORATION = re.compile(r"[|;*`\"\ufffd]|:?-{3,}:?")
_INDEX = re.compile(r"[0-9]{1,2}")
_NUMBER = re.compile(r"[0-9]{1,12}[.,][0-9]+")
# After any of these, the lack of a matrix is no stall.
_OTHER_ENDING = re.compile(r"Cuda failure|NOTE: The CUDA Samples|^\s*(?:\[?\.\.\.|\u2026)")

Cells = dict[tuple[int, int], float]


@dataclass
class _Section:
    heading: re.Match[str]
    body: str
    size: int
    cells: Cells

    @property
    def kind(self) -> tuple[str, ...]:
        """The same for a matrix with P2P on and its control with P2P off."""
        return self.heading["ways"], self.heading["measure"]

    @property
    def direct(self) -> bool:
        return self.heading["p2p"] == "En"


def read_bandwidths(text: Text, file: str) -> Iterator[Reading]:
    plain = text.plain
    headings = list(_HEADING.finditer(plain))
    run: list[_Section] = []
    start = 0
    for place, heading in enumerate(headings, 1):
        body = plain[heading.end() : headings[place].start() if headings[place:] else len(plain)]
        if run and (heading["title"] or any(s.heading.groups() == heading.groups() for s in run)):
            yield from _reading(file, plain[start : run[-1].heading.end()], run)
            start, run = run[-1].heading.end(), []
        run.append(_Section(heading, body, *_matrix(body, bool(heading["connectivity"]))))
    yield from _reading(file, plain[start:], run)


def _matrix(body: str, flags: bool) -> tuple[int, Cells]:
    """The number of columns, and the cells. Line ends mean nothing, since mail moves them."""
    words = _DECORATION.sub(" ", body[: 16 * MAX_GPUS**2]).split()
    size = 0
    if words and _CORNER.fullmatch(words[0]):
        while words[size + 1 : size + 2] == [str(size)] and size < MAX_GPUS:
            size += 1
        del words[: size + 1]
    rows: list[tuple[int, list[float]]] = []
    for place, word in enumerate(words, 1):
        if flags and rows and len(rows[-1][1]) < size and word in ("0", "1"):
            rows[-1][1].append(float(word))
        elif _INDEX.fullmatch(word) and (not rows or int(word) > rows[-1][0]):
            rows.append((int(word), []))
        # The last number may have been cut in the middle.
        elif rows and _NUMBER.fullmatch(word) and (place < len(words) or word[-3] in ".,"):
            rows[-1][1].append(float(word.replace(",", ".")))
        else:
            break
    size = size or min(max((len(cells) for _, cells in rows), default=0), MAX_GPUS)
    cells = {}
    for row, values in rows:
        # A short row in the middle has lost a cell, and nothing says which.
        if row >= size or len(values) > size or (len(values) < size and row != rows[-1][0]):
            break
        cells.update({(row, column): value for column, value in enumerate(values)})
    return size, cells


def _reading(file: str, plain: str, sections: list[_Section]) -> Iterator[Reading]:
    reading = Reading(BANDWIDTH, file)
    for index, model, bus, device, domain in _DEVICE.findall(plain):
        gpu = reading.gpu(int(index))
        gpu.model = " ".join(model.split())
        gpu.bus_id = f"{int(domain, 16):04x}:{int(bus, 16):02x}:{int(device, 16):02x}.0"
    for a, verb, b in _ACCESS.findall(plain):
        if int(a) != int(b):
            reading.advertise(int(a), int(b), verb == "CAN")
    for section in sections:
        for index in range(section.size):
            reading.gpu(index)
        if section.heading["connectivity"]:
            for (a, b), flag in section.cells.items():
                if a != b:
                    reading.advertise(a, b, bool(flag))
    if not (reading.gpus or sections):
        return
    reading.counted = any(section.cells for section in sections)
    measured = [section for section in sections if section.heading["measure"]]
    for a, b in reading.pairs():
        _judge(reading.link(a, b), measured)
    _note_ending(reading, measured)
    yield reading


def _refused(link: hw.Link) -> bool:
    return link.HasField("advertised") and not link.advertised


def _judge(link: hw.Link, sections: list[_Section]) -> None:
    directions = (link.pair.a, link.pair.b), (link.pair.b, link.pair.a)
    controls = {section.kind: section.cells for section in sections if not section.direct}
    one_way = [section for section in sections if section.heading["ways"] == "Uni"]
    if host := [s.cells[d] for s in one_way if not s.direct for d in directions if d in s.cells]:
        link.host_gbps = min(host)
    if _refused(link):
        return  # "Enabled" went through the host too
    if direct := [s.cells[d] for s in one_way if s.direct for d in directions if d in s.cells]:
        link.direct_gbps = min(direct)
    for section in sections:
        for direction in directions:
            if section.direct and direction in section.cells:
                control = controls.get(section.kind, {}).get(direction)
                if fault := _fault(section, section.cells[direction], control):
                    link.state, link.detail = hw.LINK_STATE_SLOW, fault
                    return
                if control and section.heading["measure"] == "Bandwidth":
                    link.state = hw.LINK_STATE_GOOD


def _fault(section: _Section, value: float, control: float | None) -> str:
    if section.heading["measure"] == "Latency":
        slow = control and value > SLOW_LATENCY_FACTOR * control
        return f"a latency of {value:.2f} us with P2P, {control:.2f} without" if slow else ""
    ways = " in both directions at once" if section.heading["ways"] == "Bi" else ""
    if control is None:
        # Nothing at all is too slow beside any control.
        return f"0.00 GB/s with P2P{ways}" if value == 0 else ""
    slow = value + ROUNDING_GBPS < SLOW_RATIO * control
    return f"{value:.2f} GB/s with P2P{ways}, {control:.2f} without" if slow else ""


def _note_ending(reading: Reading, sections: list[_Section]) -> None:
    last = sections[-1] if sections else None
    if last and not last.size and not _OTHER_ENDING.search(last.body[:2000]):
        used_p2p = any(section.direct for section in sections)
        offered = [pair for pair, link in reading.links.items() if not _refused(link)]
        heading = " ".join(last.heading[0].split())
        # A paste of the heading alone shows no pairs, and still shows the stall.
        direct = last.direct and bool(offered or not reading.links)
        reading.stall = Stall(heading, direct, offered if used_p2p else [])
        return
    unjudged = [
        link
        for link in reading.links.values()
        if link.state == hw.LINK_STATE_UNKNOWN and not _refused(link)
    ]
    if unjudged or not reading.gpus:
        which = f"{len(unjudged)} of {len(reading.links)} pairs" if unjudged else "any pair"
        reading.gaps.append(f"lacks the speeds with and without P2P for {which}")
