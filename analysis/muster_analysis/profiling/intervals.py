"""Sets of moments, as sorted spans that do not touch."""

import bisect
import itertools
from collections.abc import Iterable

Span = tuple[int, int]


class Intervals:
    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.spans: list[Span] = []
        for began, ended in sorted(span for span in spans if span[1] > span[0]):
            if self.spans and began <= self.spans[-1][1]:
                self.spans[-1] = self.spans[-1][0], max(ended, self.spans[-1][1])
            else:
                self.spans.append((began, ended))
        self._starts = [began for began, _ in self.spans]
        self._before = [0, *itertools.accumulate(ended - began for began, ended in self.spans)]

    @property
    def total(self) -> int:
        return self._before[-1]

    def within(self, began: int, ended: int) -> int:
        """How much of the set lies between the two."""
        return self._until(ended) - self._until(began)

    def _until(self, moment: int) -> int:
        count = bisect.bisect_right(self._starts, moment)
        return self._before[count] - max(self.spans[count - 1][1] - moment, 0) if count else 0
