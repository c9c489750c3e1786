"""A quiz: questions that are asked with no passage in the prompt, and the replies that a model gives."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from openllm.data.batching.conversations import without_thinking
from openllm.data.schemas.questions import Question
from openllm.evaluation.grading import grade
from openllm.evaluation.report import Graded
from openllm.inference.sampling import Sampling, replies_to, text_after
from openllm.messages import UserError
from openllm.models.interface import LanguageModel

LONGEST_REPLY = 72  # tokens, beside those of the answer


def prompt_for(model: LanguageModel, question: str) -> list[int]:
    """A base without a chat template gets it on a line, as it is trained."""
    if model.tokenizer.has_chat_template:
        return without_thinking(model.tokenizer, question)
    return model.encoder().prompt_ids(f"{question}\n")


def replies_of(model: LanguageModel, questions: Sequence[Question]) -> list[str]:
    """Greedy, so that the same weights give the same score."""
    prompts = [prompt_for(model, question.text) for question in questions]
    longest = max(prompts, key=len, default=[])
    if len(longest) >= model.context:
        raise UserError(
            "The question {question!r} does not fit in the model's context of {context:,} tokens. Shorten it.",
            question=questions[prompts.index(longest)].text[:60],
            context=model.context,
        )
    answers = model.tokenizer.encode([min(question.answers, key=len, default="") for question in questions])
    room = min(model.context - len(longest), LONGEST_REPLY + max(map(len, answers), default=0) // 2)
    written = replies_to(model, prompts, Sampling(room), model.stop_tokens())
    replies = (text_after(model, prompt, ids).strip() for prompt, ids in zip(prompts, written, strict=True))
    return [reply if model.tokenizer.has_chat_template else reply.partition("\n")[0] for reply in replies]


def graded(questions: Sequence[Question], replies: Sequence[str]) -> list[Graded]:
    return [
        Graded(
            question=it.text,
            answer=it.answers[0] if len(it.answers) == 1 else list(it.answers),
            reply=reply,
            outcome=grade(it.text, it.answers, reply, it.passage),
            source=it.source,
            passage=it.passage,
        )
        for it, reply in zip(questions, replies, strict=True)
    ]


def summary(replies: Sequence[Graded]) -> dict[str, Any]:
    """As the `quiz` command prints it."""
    counts = Counter(it.outcome for it in replies)
    shown = [
        it.model_dump(include={"question", "answer", "reply"})
        | {"right": it.outcome == "right", "declined": it.outcome == "declined"}
        for it in replies
    ]
    tally = {outcome: counts[outcome] for outcome in ("right", "wrong", "declined")}
    return {"score": counts["right"] / len(replies), **tally, "replies": shown}
