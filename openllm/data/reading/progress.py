"""How far the reading of many files has come: a bar on a terminal, and elsewhere a notice, which the page shows."""

import time

from openllm.messages import wait
from openllm.messages.terminal import Bar, can_draw

GAP_SECONDS = 1.0


class FileProgress:
    def __init__(self) -> None:
        self.count, self.told_at, self.has_told = 0, time.monotonic(), False
        self.bar = Bar(desc="Reading", unit=" files", delay=GAP_SECONDS / 4, leave=False, disable=not can_draw())

    def advance(self, found: int) -> None:
        """`found` grows as further folders and archives are opened."""
        self.count += 1
        total = max(found, self.count)
        if not self.bar.disable:
            self.bar.total = total
            self.bar.update()
        elif time.monotonic() - self.told_at >= GAP_SECONDS:
            wait("Reading file {count:,} of {total:,}.", count=self.count, total=total)
            self.told_at, self.has_told = time.monotonic(), True

    def close(self) -> None:
        self.bar.close()
        if self.has_told:
            wait("")
