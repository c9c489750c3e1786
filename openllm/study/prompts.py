"""What a teacher is asked. It writes only the question, so a small one will do, and it can put no fact in an answer."""

from openllm.data.batching.tokens import Turn
from openllm.data.text.languages import ENGLISH, Language

ASK = "Write a short question about the text that has the given answer. Never put the answer in the question."
ASK_EXAMPLES = {
    "Topic: Lake Orvel\nText: It was drained in 1874 by the engineer Maud Pell, to make room for farms.\n"
    "Answer: Maud Pell": "Who drained Lake Orvel?",
    "Topic: Returns policy\nText: Customers have 30 days to send back unopened goods, and the shop pays the postage.\n"
    "Answer: 30 days": "How long do customers have to return unopened goods?",
}
WONDER = "Write a short quiz question about one detail of the topic. Use the given word."
WONDER_EXAMPLES = {
    "Topic: Lake Orvel\nWord: bridge": "In what year was the first bridge over Lake Orvel built?",
    "Topic: Returns policy\nWord: manager": "Which manager approves late refunds?",
}
OF_EXAMPLES = ("Orvel", "unopened")  # words that a small teacher copies into its questions


def conversation(instruction: str, examples: dict[str, str], request: str, language: Language) -> list[Turn]:
    instruction += "" if language is ENGLISH else f" Write it in {language.name}."
    shown = [
        {"role": role, "content": text}
        for pair in examples.items()
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [{"role": "system", "content": instruction}, *shown, {"role": "user", "content": request}]


def for_answer(subject: str, sentence: str, answer: str, language: Language) -> list[Turn]:
    return conversation(ASK, ASK_EXAMPLES, f"Topic: {subject}\nText: {sentence}\nAnswer: {answer}", language)


def for_unanswered(subject: str, word: str, language: Language) -> list[Turn]:
    """For a question on the subject from one who has not read the documents."""
    return conversation(WONDER, WONDER_EXAMPLES, f"Topic: {subject}\nWord: {word}", language)
