"""Figures as people read them."""

from collections.abc import Mapping

from openllm.messages.message import Message


def duration(seconds: float) -> Message:
    if seconds < 90:
        return Message("{seconds:.0f} s", seconds=seconds)
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return Message("{hours} h {minutes} min", hours=hours, minutes=minutes)
    return Message("{minutes} min", minutes=minutes)


def size(count: float) -> Message:
    if count >= 1e12:
        return Message("{size:,.0f} TB", size=count / 1e12)
    if count >= 0.9995e9:
        return Message("{size:.3g} GB", size=count / 1e9)
    if count >= 0.9995e6:
        return Message("{size:.3g} MB", size=count / 1e6)
    return Message("{size:.3g} kB", size=count / 1e3)


def counts(tally: Mapping[str, int]) -> Message:
    entries = [Message("{kind}: {count:,}", kind=Message(kind), count=count) for kind, count in tally.items()]
    return Message("{entries}", entries=entries)
