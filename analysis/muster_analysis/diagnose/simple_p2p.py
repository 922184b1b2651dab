"""The output of NVIDIA's simpleP2P, which tries one pair and does compare the bytes."""

import re
from collections.abc import Iterator

from muster_analysis.diagnose.reading import SIMPLE, Reading, Stall
from muster_analysis.findings.lines import Text
from muster_proto import hardware_pb2 as hw

LANDMARKS = {r"Checking for multiple GPUs": 4, r"Enabling peer access between": 4}


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(" ", r"\s+"))


_GPU = r"GPU(\d\d?)"
_START = _words(r"Checking for multiple GPUs")
_COUNT = _words(r"CUDA-capable device count: (\d\d?)\b")
_ACCESS = _words(
    rf"Peer access from ([^>]{{1,80}}?) \({_GPU}\) -> [^>]{{1,80}}? \({_GPU}\) : (Yes|No)"
)
_PAIR = _words(
    rf"(?:Enabling peer access between|cudaMemcpy between|Run kernel on) {_GPU}"
    rf"(?: and|, taking source data from) {_GPU}"
)
_SPEED = _words(r"cudaMemcpy between GPU\d+ and GPU\d+: (\d{1,9}\.\d+)\s*GB/s")
_WRONG = _words(r"Verification error @ element[^\n]{0,100}|Test failed!")
_PASSED = _words(r"Test passed")
# Each step in order, and whether the work that follows it crosses the link.
_STEPS = {
    "Creating event handles": True,
    "cudaMemcpyPeer / cudaMemcpy between": False,
    "Run kernel on": True,
    "Copy data back to host": False,
    "CUDA error at": False,
}


def read_simple_p2p(text: Text, file: str) -> Iterator[Reading]:
    for run in _START.split(text.plain):
        reading = Reading(SIMPLE, file, counted=False)
        if count := _COUNT.search(run):
            reading.counted = True
            for index in range(int(count[1])):
                reading.gpu(index)
        for model, a, b, answer in _ACCESS.findall(run):
            if int(a) != int(b):
                reading.gpu(int(a)).model = " ".join(model.split())
                reading.advertise(int(a), int(b), answer == "Yes")
        if (pair := _PAIR.search(run)) and int(pair[1]) != int(pair[2]):
            _judge(reading, int(pair[1]), int(pair[2]), run[pair.start() :])
        elif any(link.advertised for link in reading.links.values()):
            reading.gaps.append("ends before the test of a pair")
        if reading.gpus:
            for index in range(max(reading.gpus)):
                reading.gpu(index)
            yield reading


def _judge(reading: Reading, a: int, b: int, rest: str) -> None:
    reading.advertise(a, b, True)
    link = reading.link(a, b)
    speed = _SPEED.search(rest)
    wrong, passed = _WRONG.search(rest), _PASSED.search(rest)
    if wrong and not (passed and passed.start() < wrong.start()):
        link.state, link.detail = hw.LINK_STATE_CORRUPT, " ".join(wrong[0].split())
        link.detail += f" (at {speed[1]} GB/s)" if speed else ""
    elif passed:
        # Its speed is left out: beside other pairs' typical speeds it would skew the plan.
        link.state = hw.LINK_STATE_GOOD
    else:
        reached = [step for step in _STEPS if _words(step).search(rest)]
        if reached and _STEPS[reached[-1]]:
            reading.stall = Stall(f"{reached[-1]}...", True, [(link.pair.a, link.pair.b)])
        else:
            reading.gaps.append("ends before its verdict")
