"""Examples for preference training: each is a pack of its own, so a step counts examples and never splits one."""

import itertools
from collections.abc import Iterable

import numpy as np

from openllm.data.conversations import is_conversation, replies_of, template_ids
from openllm.data.encoder import Encoder
from openllm.data.passages import Passage
from openllm.data.reading.dialogues import text_in
from openllm.data.tokens import Tokens
from openllm.data.windows import IGNORED, Example, Pack, Window
from openllm.messages import Message, UserError


def rejected_of(passage: Passage) -> Passage:
    assert passage.details
    rejected = passage.details["rejected"]
    if isinstance(rejected, list):
        return passage._replace(text=text_in(rejected), details=passage.details | {"reply": rejected})
    return passage._replace(text=rejected)


class ResponseEncoder(Encoder):
    def packs(self, passages: list[Passage]) -> list[Pack]:
        return [[self.example(passage)] for passage in passages]

    def example(self, passage: Passage) -> Example:
        details = passage.details or {}
        responses = self.tokens([passage, rejected_of(passage)] if "rejected" in details else [passage])
        if not all(tokens.count for tokens in responses):
            raise UserError("A response in {path} has no turn of the assistant. Correct its roles.", path=passage.path)
        # The longer response decides, so that both follow the same prompt.
        room = max(self.length + 1 - max(len(tokens.scored) for tokens in responses), self.length // 2)
        first, *second = (
            self.windows(tokens._replace(given=self.shortened(tokens.given, room, room - 1))) for tokens in responses
        )
        return Example((*first, *itertools.chain(*second)), details.get("label"), len(first) if second else None)


def reward_ids(encoder: Encoder, passage: Passage) -> list[int]:
    """All that a reward model reads: BOS, prompt, response and EOS, or the template's whole rendering."""
    if is_conversation(passage):
        turns, _ = replies_of(passage)
        return template_ids(encoder.tokenizer, turns, (passage.details or {})["options"], opens_reply=False)
    [tokens] = encoder.tokens([passage])
    return tokens.given + tokens.scored


class RewardEncoder(ResponseEncoder):
    """Only the last token is scored, and it is an input too."""

    def example(self, passage: Passage) -> Example:
        return Example(tuple(self._window(reward_ids(self, it)) for it in (passage, rejected_of(passage))), None, 1)

    def _window(self, ids: list[int]) -> Window:
        if len(ids) > self.length:
            self.say_once(
                Message(
                    "Some pairs do not fit {length} tokens, so only their ends are read. Raise --seq-len.",
                    length=self.length,
                )
            )
            ids = ids[:1] + ids[1 - self.length :]
        return Window(np.array(ids), np.array([IGNORED] * (len(ids) - 1) + ids[-1:]))


class PromptEncoder(ResponseEncoder):
    """For PPO. A prompt's own loss stands in for the held-out loss, as there is no response to score."""

    def tokens(self, passages: list[Passage]) -> list[Tokens]:
        prompts = (self.prompt_ids(it.prompt or "", (it.details or {}).get("options")) for it in passages)
        return [Tokens(ids[:1], ids[1:]) for ids in prompts]

    def example(self, passage: Passage) -> Example:
        [tokens] = self.tokens([passage])
        ids = self.shortened(tokens.given + tokens.scored, self.length, self.length - 1)
        return Example((Window(np.array(ids), np.array(ids)),), passage=passage)


def kind_of_passages(passages: Iterable[Passage]) -> str:
    """The stage that they imply. Documents and conversations mix; a preference mixes with nothing."""
    stages, kinds = {"rejected": "dpo", "label": "kto", "is_prompt_alone": "ppo"}, set()
    for passage in passages:
        plain = "pretrain" if passage.prompt is None else "sft"
        kinds.add(next((stages[key] for key in passage.details or () if key in stages), plain))
    if len(kinds) > 1 and not kinds <= {"pretrain", "sft"}:
        raise UserError("--data mixes preferences with other text. Give one kind.")
    return "sft" if "sft" in kinds else min(kinds, default="pretrain")
