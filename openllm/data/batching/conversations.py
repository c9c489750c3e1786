"""A conversation as the base's own template writes it, once, with only the assistant's tokens scored."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from openllm.data.batching.tokens import Tokenizer, Tokens, Turn, shared_start
from openllm.data.passages import Passage
from openllm.data.schemas.dialogues import text_in
from openllm.messages import Message

PLACEHOLDER = "\ue000"  # a character for private use, which no template holds


def template_ids(tokenizer: Tokenizer, turns: list[Turn], options: Mapping[str, Any], opens_reply: bool) -> list[int]:
    return tokenizer.encode([tokenizer.render(turns, options, opens_reply)], parses_markers=True)[0]


def request_ids(tokenizer: Tokenizer, request: str) -> list[int]:
    return template_ids(tokenizer, [{"role": "user", "content": request}], {}, opens_reply=True)


def without_thinking(tokenizer: Tokenizer, request: str) -> list[int]:
    """A model that thinks first would spend all its tokens on that. Some templates open a thought whatever is asked."""
    text = tokenizer.render([{"role": "user", "content": request}], {"enable_thinking": False}, opens_reply=True)
    closing = "\n</think>\n\n" if text.rstrip().endswith("<think>") else ""
    return tokenizer.encode([text + closing], parses_markers=True)[0]


def user_opening(tokenizer: Tokenizer) -> list[int]:
    """All that comes before a user's first word."""
    rendered = tokenizer.render([{"role": "user", "content": PLACEHOLDER}], {})
    return tokenizer.encode([rendered.partition(PLACEHOLDER)[0].rstrip(" ")], parses_markers=True)[0] or [tokenizer.bos]


def replies_of(passage: Passage) -> tuple[list[Turn], list[int]]:
    """The turns, and which of them are scored. OpenAI's format leaves one out by a weight of 0."""
    assert passage.details and isinstance(passage.prompt, list)
    turns = [*passage.prompt, *passage.details["reply"]]
    first = 1 if passage.details.get("scores_earlier_replies") else len(passage.prompt)
    return turns, [
        at for at in range(first, len(turns)) if turns[at]["role"] == "assistant" and turns[at].get("weight", 1)
    ]


def is_conversation(passage: Passage) -> bool:
    return "reply" in (passage.details or ())


def scored_text(passage: Passage) -> str:
    if not is_conversation(passage):
        return passage.text
    turns, replies = replies_of(passage)
    return "".join(text_in([turns[at]]) for at in replies) or passage.text


def whole_text(passage: Passage) -> str:
    prompt = text_in(passage.prompt) if isinstance(passage.prompt, list) else passage.prompt
    return f"{prompt}\n{passage.text}" if prompt else passage.text


def conversation_tokens(passage: Passage, tokenizer: Tokenizer, longest: int) -> tuple[Tokens, list[Message]]:
    """With whatever the template leaves out. One of over `longest` tokens is not searched for its replies."""
    (turns, replies), options = replies_of(passage), (passage.details or {})["options"]
    rendered = tokenizer.render(turns, options)
    [ids] = tokenizer.encode([rendered], parses_markers=True)
    if len(ids) > 2 * longest:  # what follows its last reply does not count, and is never that much
        return Tokens(ids[:1], ids[1:]), []
    starts: list[int] = []
    for at in replies:
        starts.append(reply_start(tokenizer, turns[:at], options, ids, after=starts[-1] if starts else 0))
    scored: list[int] = []
    stops = (tokenizer.turn_end, tokenizer.eos)
    for at, start, limit in zip(replies, starts, [*starts[1:], len(ids)], strict=False):
        # What a template writes after the turn's end is never generated.
        ends = [place + 1 for place in range(start, limit) if ids[place] in stops]
        quoted = sum(token in stops for token in tokenizer.encode([turns[at]["content"]], parses_markers=True)[0])
        end = next(iter(ends[quoted:]), 0)
        if turns[at].get("tool_calls") and at < len(turns) - 1:  # it may end with a marker of its own
            so_far = template_ids(tokenizer, turns[: at + 1], options, False)
            if len(so_far) < end and shared_start(so_far, ids) == len(so_far):
                end = len(so_far)
        if not end and at == replies[-1]:
            ids = [*ids, tokenizer.eos]
            end = len(ids)
        scored += range(start, end or shared_start(template_ids(tokenizer, turns[: at + 1], options, False), ids))
    if not scored:
        return Tokens(ids, []), []
    unscored = tuple(place - scored[0] for place in sorted(set(range(scored[0], scored[-1])) - set(scored)))
    tokens = Tokens(ids[: scored[0]] or [tokenizer.bos], ids[scored[0] : scored[-1] + 1], unscored)
    return tokens, list(left_out(tokenizer, turns, options, rendered))


def reply_start(
    tokenizer: Tokenizer, before: list[Turn], options: Mapping[str, Any], ids: list[int], after: int
) -> int:
    asked = template_ids(tokenizer, before, options, opens_reply=True)
    if (start := shared_start(asked, ids)) == len(asked):
        return start
    plain = template_ids(tokenizer, before, options, opens_reply=False)
    if start > (header_start := shared_start(plain, asked)):
        return start
    # The template writes earlier turns otherwise once later ones follow, so the reply is found by its header.
    header = asked[header_start:]
    return next((at + len(header) for at in range(after, len(ids)) if ids[at : at + len(header)] == header), start)


def left_out(tokenizer: Tokenizer, turns: list[Turn], options: Mapping[str, Any], rendered: str) -> Iterator[Message]:
    def is_there(text: str) -> bool:
        return any(form in rendered for form in (text.strip(), json.dumps(text, ensure_ascii=False)[1:-1]))

    def renamed(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        return entry | ({"function": renamed(entry["function"])} if "function" in entry else {"name": PLACEHOLDER})

    # A tool's name may stand in the text by chance, so it is changed to see whether the rendering follows.
    tools = list(map(renamed, options.get("tools") or ()))
    if tools and tokenizer.render(turns, {**options, "tools": tools}) == rendered:
        yield Message("the list of tools")
    for at, turn in enumerate(turns):
        if not is_there(turn["content"]):
            yield Message("text of the role {role}", role=turn["role"])
        if calls := turn.get("tool_calls"):
            changed = [*turns[:at], turn | {"tool_calls": list(map(renamed, calls))}, *turns[at + 1 :]]
            if tokenizer.render(changed, options) == rendered:
                yield Message("tool calls")
        if not all(is_there(str(turn.get(name, ""))) for name in ("reasoning_content", "reasoning", "thinking")):
            yield Message("the assistant's reasoning")
