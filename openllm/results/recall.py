"""Whether the model knows its documents: the terms particular to them that it completes, and what it recites."""

import itertools
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from openllm.data.tokens import shared_start
from openllm.data.windows import IGNORED, Window
from openllm.models.interface import LanguageModel
from openllm.models.passes import Passes
from openllm.results.changes import FEWEST_PASSAGES
from openllm.results.evaluate import losses_and_misses
from openllm.results.scores import Score, Scores
from openllm.tokenizers.interface import Tokenizer

MOST_TERMS, MOST_TERMS_IN_WINDOW, FEWEST_CONTEXT_TOKENS, SEARCHED_WINDOWS = 200, 8, 8, 400
RECITED_TOKENS, FEWEST_DISTINCT = 50, 15
TERM = re.compile(
    r"(?<![\w-])(?:"
    r"\w*\d[\w.:/-]*\w"  # a number, a date or a code
    r"|\w+_\w+|[a-z]+[A-Z]\w+"  # an identifier
    r"|(?<=[^\W\d_] )[^\W\d_a-z]\w{3,}"  # a word within a sentence, which counts if it has a capital
    r")"
    r"|(?<=[\u3000-\u9fff])[\da-zA-Z][\da-zA-Z.-]+\w",  # the same within Chinese or Japanese
    re.UNICODE,
)


class Recall:
    """A term is completed if each of its tokens ranks first, after the text before it as that was trained on."""

    def __init__(self, trained: list[Window], tokenizer: Tokenizer, most_tokens: int) -> None:
        self.windows: list[Window] = []
        self.terms: list[list[slice]] = []  # in each window, among its scored tokens
        seen: set[str] = set()
        for window in trained[:SEARCHED_WINDOWS]:
            if sum(map(len, self.terms)) >= MOST_TERMS or sum(it.size for it in self.windows) >= most_tokens:
                break
            room = min(MOST_TERMS_IN_WINDOW, MOST_TERMS - sum(map(len, self.terms)))
            terms = list(itertools.islice(terms_in(window, tokenizer, seen), room))
            if terms or (window.scored > RECITED_TOKENS and len(self.windows) < FEWEST_PASSAGES):
                self.windows.append(window)
                self.terms.append(terms)

    def measure(self, model: LanguageModel, passes: Passes) -> Scores:
        if not self.windows:
            return {}
        hits = [found[:, 1] == 0 for found in passes.measure(model, self.windows, partial(losses_and_misses, model))]
        scores = {"recited": Score.of_each(map(is_recited, self.windows, hits))}
        completed = [[own[term].all() for term in terms] for own, terms in zip(hits, self.terms, strict=True) if terms]
        if completed:
            scores["recall"] = Score(sums=[float(sum(it)) for it in completed], counts=list(map(len, completed)))
        return scores


def terms_in(window: Window, tokenizer: Tokenizer, seen: set[str]) -> Iterator[slice]:
    """Only a term's first use counts, since a later one can be copied."""
    targets = window.targets[window.targets != IGNORED].tolist()
    text = tokenizer.decode(targets)
    prompt = tokenizer.decode(window.inputs[window.targets == IGNORED].tolist())
    for found in TERM.finditer(text):
        term, before = found[0], text[: found.start()]
        is_particular = not term.isalpha() or term != term.lower()
        if len(term) < 3 or not is_particular or term in seen or term in before or term in prompt:
            continue
        without, with_term = tokenizer.encode([before[-20:].rstrip(), before[-20:] + term])
        ids = with_term[shared_start(without, with_term) :]
        place = next((at for at in range(len(targets)) if targets[at : at + len(ids)] == ids), -1)
        is_common_word = len(ids) == 1 and term.isalpha()
        if place >= (0 if prompt else FEWEST_CONTEXT_TOKENS) and not is_common_word:
            seen.add(term)
            yield slice(place, place + len(ids))


def is_recited(window: Window, hits: np.ndarray) -> bool:
    """Anyone can continue a rule of dashes, so the tokens must vary."""
    targets, misses = window.targets[window.targets != IGNORED], np.flatnonzero(~hits)
    runs = (targets[before + 1 : after] for before, after in itertools.pairwise([-1, *misses, len(hits)]))
    return any(len(run) >= RECITED_TOKENS and len(set(run)) >= FEWEST_DISTINCT for run in runs)
