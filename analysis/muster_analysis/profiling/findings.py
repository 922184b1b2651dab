"""What a profile finds, each with the most that mending it could gain."""

import collections
import statistics
from collections.abc import Callable, Iterator, Sequence

from muster_analysis.findings import NOTE, WARNING, finding
from muster_analysis.findings.frames import at_frame
from muster_analysis.profiling import lines, operators
from muster_analysis.profiling.blame import Blame, Path, is_loading
from muster_analysis.profiling.intervals import Intervals
from muster_analysis.profiling.recordings import Event, Place, Recording, place_of, words
from muster_proto.finding_pb2 import Finding, Site
from muster_proto.profile_pb2 import RankDifference
from muster_proto.util import quantities, text

# Shares of the step.
INPUT_SHARE = 0.2
STRAGGLER_SHARE = 0.15
NOTABLE_SHARE = 0.05
PRODUCTS_SHARE = 0.2
LAUNCH_IDLE_SHARE = 0.3
# About what a launch costs the host, through torch.
SHORT_KERNEL_S = 20e-6
# A change of shape brings one recompilation, after which the shape is dynamic.
MANY_COMPILATIONS = 3
# Dynamo's default, after which it runs the function uncompiled.
COMPILATION_LIMIT = 8
FIRST_WITH_TENSOR_CORES = 7
MAX_SITES = 8
MAX_COLLECTIONS = 5000

_CALLS = {"print": "printing a tensor", "synchronize": "synchronize()"}

Shares = dict[int, float]


class Judge:
    def __init__(self, blames: Sequence[Blame], differences: Sequence[RankDifference]) -> None:
        self._blames = {blame.recording.rank: blame for blame in blames}
        self._recordings = [blame.recording for blame in blames]
        self._differences = differences
        steps_s = [one.step_s for one in self._recordings if one.step_s]
        self._step_s = statistics.median(steps_s) if steps_s else None
        times = {one.rank: (operators.gpu_time(one), one.step_s) for one in self._recordings}
        self._idle = {
            rank: gpu.idle_s / step for rank, (gpu, step) in times.items() if gpu and step
        }

    def findings(self) -> list[Finding]:
        """Warnings first, and among them the largest gain."""
        checks = (
            self._input_bound, self._straggler, self._host_sync, self._unpinned_copies,
            self._launch_bound, self._float32_products, self._recompiling, self._gc_pauses,
            self._anomaly_detection,
        )  # fmt: skip
        found = [one for check in checks for one in check()]
        return sorted(found, key=lambda one: (-one.severity, -one.gain_share))

    def _input_bound(self) -> Iterator[Finding]:
        if shares := self._at_least(INPUT_SHARE, lambda blame: blame.data_share):
            sites, where = self._costliest(shares, lambda path: is_loading(path[0]))
            summary = f"{self._who(shares)} {_mean(shares)} of the time on getting data{where}"
            yield self._finding("input-bound", summary, shares, sites)

    def _straggler(self) -> Iterator[Finding]:
        waits = {rank: blame.peers_share for rank, blame in self._blames.items()}
        for difference in self._differences:
            slow = list(difference.ranks)
            rest = statistics.median(share for rank, share in waits.items() if rank not in slow)
            ahead = rest - max(waits[rank] for rank in slow)
            if ahead >= STRAGGLER_SHARE:
                shares, at = dict.fromkeys(slow, ahead), difference.at
                summary = f"{self._who(shares)} {self._amount(difference.extra_share)} more"
                summary += f"{at_frame(at)}, and the others wait"
                sites = [Site(rank=rank, file=at.file, line=at.line) for rank in slow]
                remedy = "Spread that line's work over the ranks, do it less often, or in a thread."
                yield self._finding("straggler", summary, shares, sites, remedy)
                return

    def _host_sync(self) -> Iterator[Finding]:
        on_gpu = any(one.raw.gpu_generation for one in self._recordings)
        reads = {one.rank: own for one in self._recordings if (own := _reads(one, on_gpu))}
        if not reads:
            return
        named = dict.fromkeys(
            f"{call}{at_frame(place.frame())}" for own in reads.values() for place, call in own
        )
        listed = ", ".join(list(named)[:3]) + (" and more" if len(named) > 3 else "")
        sites = [_site(rank, own[0][0]) for rank, own in reads.items()]
        if not on_gpu:
            summary = f"on a GPU, each step would wait for it: {listed}"
            yield finding("host-sync", NOTE, summary, ranks=reads, sites=sites, gain_share=0)
            return
        shares = {rank: self._idle_share(rank) for rank in reads}
        found = self._finding("host-sync", f"each step waits for the GPU: {listed}", shares, sites)
        found.severity = WARNING if found.gain_share >= NOTABLE_SHARE else NOTE
        yield found

    def _unpinned_copies(self) -> Iterator[Finding]:
        if shares := self._at_least(NOTABLE_SHARE, _share_in(operators.is_unpinned_copy)):
            sites, where = self._costliest(shares, lambda path: path[1] in ("to", "cuda"))
            summary = f"copies to the GPU from unpinned memory take {_mean(shares)} of the step"
            yield self._finding("unpinned-copies", summary + where, shares, sites)

    def _launch_bound(self) -> Iterator[Finding]:
        def unexplained(blame: Blame) -> float:
            one = blame.recording
            if one.rank not in self._idle or operators.usual_kernel_s(one) > SHORT_KERNEL_S:
                return 0.0
            kernels = sum(map(operators.is_compute, one.events)) / operators.steps_in(one)
            # Otherwise it is something else that keeps the host busy.
            launching = 2 * kernels * SHORT_KERNEL_S / (one.step_s or 1)
            return min(self._idle_share(one.rank), launching)

        if shares := self._at_least(LAUNCH_IDLE_SHARE, unexplained):
            one = self._blames[min(shares)].recording
            count = sum(map(operators.is_compute, one.events)) / operators.steps_in(one)
            summary = (
                f"a step launches {count:,.0f} kernels of about "
                f"{operators.usual_kernel_s(one) * 1e6:.0f} µs, and the GPU waits between them"
            )
            yield self._finding("launch-bound", summary, shares)

    def _float32_products(self) -> Iterator[Finding]:
        products = _share_in(operators.is_float32_product)

        def avoidable(blame: Blame) -> float:
            return products(blame) * (blame.recording.raw.gpu_generation >= FIRST_WITH_TENSOR_CORES)

        if shares := self._at_least(PRODUCTS_SHARE, avoidable):
            summary = f"float32 products take {_mean(shares)} of the step, and use no tensor core"
            yield self._finding("float32-products", summary, shares)

    def _recompiling(self) -> Iterator[Finding]:
        raws = [
            raw
            for raw in (one.raw for one in self._recordings)
            if raw.most_compilations
            >= (MANY_COMPILATIONS if raw.recompilations else COMPILATION_LIMIT)
        ]
        if not raws:
            return
        shares = {raw.rank: _share_of(self._blames[raw.rank], _is_compiling) for raw in raws}
        sites, where = self._costliest(shares, _is_compiling)
        summary = f"one function has been compiled {raws[0].most_compilations} times"
        found = self._finding("recompiling", summary + where, shares, sites)
        if not any(raw.recompilations for raw in raws):
            summary += "; past its limit, 8 by default, torch.compile leaves new inputs uncompiled"
            found = finding("recompiling", NOTE, summary, ranks=shares)
        found.evidence.extend(filter(None, [words(raws[0].failed_guard, 300)]))
        yield found

    def _gc_pauses(self) -> Iterator[Finding]:
        pauses = {one.rank: _collections(one) for one in self._recordings}

        def share(blame: Blame) -> float:
            if _share_of(blame, _is_compiling) >= NOTABLE_SHARE:
                return 0.0  # the garbage is the compiler's
            return pauses[blame.recording.rank].total / blame.recording.length

        if shares := self._at_least(NOTABLE_SHARE, share):
            longest = {rank: max(pauses[rank].spans, key=lambda s: s[1] - s[0]) for rank in shares}
            places = {
                rank: place
                for rank, span in longest.items()
                for place in lines.at_moments(self._blames[rank].recording, [sum(span) // 2])
            }
            summary = f"{self._who(shares)} {_mean(shares)} of the time collecting garbage"
            summary += next((f", longest{at_frame(p.frame())}" for p in places.values()), "")
            yield self._finding(
                "gc-pauses", summary, shares, list(map(_site, places, places.values()))
            )

    def _anomaly_detection(self) -> Iterator[Finding]:
        ranks = [one.rank for one in self._recordings if one.raw.detects_anomalies]
        if shares := {rank: _share_of(self._blames[rank], _detects_anomalies) for rank in ranks}:
            summary = "anomaly detection is on: each operator saves a traceback, and is checked"
            yield self._finding("anomaly-detection", summary, shares)

    def _idle_share(self, rank: int) -> float:
        """Of the GPU, less what the wait for data explains. All of the rest, if it is unknown."""
        return max(self._idle.get(rank, 1.0) - self._blames[rank].data_share, 0.0)

    def _at_least(self, least: float, measure: Callable[[Blame], float]) -> Shares:
        shares = {rank: min(measure(blame), 1.0) for rank, blame in self._blames.items()}
        return {rank: share for rank, share in shares.items() if share >= least}

    def _costliest(self, ranks: Shares, wanted: Callable[[Path], bool]) -> tuple[list[Site], str]:
        """Each rank's costliest such line, and words for that of the rank with the most."""
        found = {
            rank: line.place
            for rank in sorted(ranks, key=lambda rank: -ranks[rank])
            for line in list(lines.lines_of(self._blames[rank], wanted).values())[:1]
        }
        where = next((f", most{at_frame(place.frame())}" for place in found.values()), "")
        return [_site(rank, place) for rank, place in sorted(found.items())], where

    def _who(self, ranks: Shares) -> str:
        if len(ranks) == len(self._blames):
            return "the job spends"
        return f"{text.numbered('rank', ranks)} spend{'s' * (len(ranks) == 1)}"

    def _amount(self, share: float) -> str:
        return (
            quantities.seconds(share * self._step_s) if self._step_s else quantities.percent(share)
        )

    def _finding(
        self, code: str, summary: str, shares: Shares, sites: Sequence[Site] = (), remedy: str = ""
    ) -> Finding:
        gain = min(max(shares.values()), 1.0)
        of = f"each step ({quantities.percent(gain)})" if self._step_s else "the time"
        summary = f"{summary}. At most {self._amount(gain)} of {of} could be gained"
        return finding(
            code, WARNING, summary, remedy=remedy, ranks=shares, sites=sites, gain_share=gain
        )


def _reads(recording: Recording, on_gpu: bool) -> list[tuple[Place, str]]:
    """float() and `if` on a tensor are no calls that a rank sees, but their waits show."""
    named = [
        (place_of(read.at), _CALLS.get(read.call) or f".{words(read.call, 20)}()")
        for read in recording.raw.reads[:MAX_SITES]
        if read.from_gpu or not on_gpu
    ]
    known = {place[:2] for place, _ in named}
    waits = collections.Counter(lines.at_moments(recording, operators.waits_for_values(recording)))
    return named + [
        (place, "reading a value")
        for place, count in waits.most_common(MAX_SITES)
        if count >= max(operators.steps_in(recording), 2) and place[:2] not in known
    ]


def _share_in(wanted: Callable[[Event], bool]) -> Callable[[Blame], float]:
    def share(blame: Blame) -> float:
        one = blame.recording
        return operators.seconds_per_step(one, wanted) / one.step_s if one.step_s else 0.0

    return share


def _share_of(blame: Blame, wanted: Callable[[Path], bool]) -> float:
    return sum(share for path, share in blame.paths.items() if wanted(path))


def _is_compiling(path: Path) -> bool:
    return any(place.file.endswith("/_dynamo/convert_frame.py") for place in path[0])


def _detects_anomalies(path: Path) -> bool:
    """It saves tracebacks in the forward pass, and checks each result of the backward pass."""
    return any(
        place.file.endswith("/traceback.py") or "/torch/autograd/" in place.file
        for place in path[0]
    )


def _collections(recording: Recording) -> Intervals:
    raw = recording.raw
    began = (at + raw.clock_offset_us for at in raw.collections_us[:MAX_COLLECTIONS])
    spans = zip(began, raw.collection_lasted_us, strict=False)
    return Intervals(
        (max(at, recording.began), min(at + lasted, recording.ended)) for at, lasted in spans
    )


def _site(rank: int, place: Place) -> Site:
    return Site(rank=rank, file=place.file, line=place.line)


def _mean(shares: Shares) -> str:
    return quantities.percent(statistics.mean(shares.values()))
