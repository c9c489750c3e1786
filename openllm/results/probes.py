"""What is asked of the base before a run, and of the model after it. No checkpoint holds the answers: they are text."""

from dataclasses import replace
from typing import NamedTuple

from openllm.data.conversations import request_ids
from openllm.data.testset import TestSet
from openllm.models.generate import Sampling, sample
from openllm.models.interface import LanguageModel
from openllm.models.passes import Passes
from openllm.results.recall import Recall
from openllm.results.scores import Score, Scores

# Each has a short answer, so a reply that runs on has lost its way.
REQUESTS = (
    "What is the capital of France?",
    "Name three fruits.",
    "What is 12 plus 30?",
    "Say hello in Spanish.",
    "Which colour is a ripe banana?",
    "Write one sentence about the sea.",
    "What is the opposite of cold?",
    "Thank me for a gift, in one line.",
    "How many days does a week have?",
    "Give me one tip for sleeping well, briefly.",
    "Who wrote Hamlet?",
    "Is a whale a fish? Answer in one sentence.",
    "Suggest a name for a cat.",
    "Rewrite this politely: give me the salt.",
    "What does a thermometer measure?",
    "Good morning! How are you?",
)
LONGEST_REPLY = 96
SAMPLES, OPENING_WORDS, OPENING_CHARACTERS, SAMPLE_TOKENS = 2, 12, 80, 32


class Answers(NamedTuple):
    scores: Scores
    samples: list[str]


class Probes:
    def __init__(self, held_out: TestSet, recall: Recall | None, is_chat_model: bool, passes: Passes) -> None:
        self.recall, self.passes = recall, passes
        encoder = replace(held_out.encoder, chat=held_out.encoder.chat or is_chat_model)
        self.requests = [request_ids(encoder.tokenizer, request) for request in REQUESTS] if is_chat_model else []
        self.prompts: dict[str, list[int]] = {}
        self.images = held_out.passages[0].images  # a prompt with images is sampled alone
        plain = [passage for passage in held_out.passages if not passage.images]
        for passage in held_out.passages[:1] if self.images else plain[:SAMPLES]:
            if passage.prompt is not None:
                shown = passage.prompt if isinstance(passage.prompt, str) else passage.prompt[-1]["content"]
                ids = held_out.encoder.prompt_ids(passage.prompt, (passage.details or {}).get("options"))
            else:
                shown = " ".join(passage.text.split()[:OPENING_WORDS])[:OPENING_CHARACTERS]
                shown = f"Continue this text: {shown}" if encoder.chat else shown
                ids = encoder.prompt_ids(shown)
            self.prompts[shown] = ids

    def ask(self, model: LanguageModel) -> Answers:
        stops, scores = model.stop_tokens(), self.recall.measure(model, self.passes) if self.recall else {}
        if self.requests and (room := model.context - max(map(len, self.requests))) > 0:
            replies = sample(model, self.requests, Sampling(min(room, LONGEST_REPLY)), stops)
            scores["endings"] = Score.of_each(reply[-1] in stops for reply in replies)
        most = min(SAMPLE_TOKENS, model.context // 2)
        prompts = [ids[most - model.context :] for ids in self.prompts.values()]
        with model.showing(self.images):
            written = sample(model, prompts, Sampling(most, temperature=0.7, top_k=40), stops)
        return Answers(scores, [text_after(model, *pair) for pair in zip(prompts, written, strict=True)])


def text_after(model: LanguageModel, prompt: list[int], ids: list[int]) -> str:
    before, stops = [] if model.decoder_start is not None else prompt[-8:], model.stop_tokens()
    text = model.tokenizer.decode(before + [token for token in ids if token not in stops])
    return text[len(model.tokenizer.decode(before)) :]
