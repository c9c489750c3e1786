"""A run goes on only with the files that it began with."""

import itertools

from openllm.messages import Message, UserError
from openllm.settings.asked import named

Fingerprints = dict[str, list[tuple[str, str]]]  # for each setting, its files' names and digests


def check_unchanged(earlier: Fingerprints, now: Fingerprints) -> None:
    for setting in (setting for setting in now if setting in earlier):
        for was, found in itertools.zip_longest(earlier[setting], now[setting], fillvalue=("", "")):
            if was[1] == found[1]:
                continue
            if len(now[setting]) > len(earlier[setting]) and found[0] not in dict(earlier[setting]):
                change = Message("{name} is new", name=found[0])
            else:
                change = Message("{name} differs or is gone", name=was[0] or found[0])
            raise UserError(
                "{flag} has changed since the run began: {change}. Put it back as it was, or start a new run.",
                flag=named(setting),
                change=change,
            )
