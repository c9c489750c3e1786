"""Study: documents become questions and answers, which the run then trains on in their place."""

import itertools
import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import orjson

from openllm.data.corpus import Corpus
from openllm.data.schemas.questions import Question
from openllm.data.sources.source import Source, is_local, questions_of
from openllm.evaluation.evaluators.interface import Quizzes
from openllm.evaluation.grading import holds
from openllm.evaluation.quiz import replies_of
from openllm.hub.model_files import ModelFiles, locate
from openllm.messages import Message, UserError, caveat, tell, warn
from openllm.messages.phases import phase
from openllm.pipeline.ingest import Inputs
from openllm.runs import manifest
from openllm.runs.folder import Run
from openllm.runs.record import Record
from openllm.settings import Settings
from openllm.study import store
from openllm.study.corrections import is_correction, with_corrections
from openllm.study.curriculum import Curriculum
from openllm.study.documents import (
    MOST_ON_CPU,
    MOST_ON_GPU,
    Material,
    characters_to_study,
    has_documents,
    material_in,
    passage_of,
)
from openllm.study.facts import facts_in
from openllm.study.questions import Written, questions_for
from openllm.study.quiz_set import Divided, asks_any_of, divide
from openllm.study.teachers.choice import Choice
from openllm.system import cluster

CHARACTERS_IN_WORD = 6
SHORTEST_CONTEXT = 256  # tokens
KNOWN_FILE = "known.json"
ENOUGH_STUDIED = 0.5  # of its steps, for an update to take it that the base knows its facts


class Studied(NamedTuple):
    inputs: Inputs  # whose corpus has the curriculum as its data, and held-out questions to validate on
    quizzes: Quizzes
    artifacts: dict[str, bytes]
    teacher: Choice | None = None  # None if the run does not study
    seconds: float = 0  # that studying took, or would take


def study(inputs: Inputs, record: Record, artifacts: dict[str, bytes], run: Run | None) -> Studied:
    """Takes the documents and the base. Without a run it only tries: no teacher is asked, and nothing is stored."""
    started = time.monotonic()
    given = [question for source in inputs.corpus.sources["quiz"] for question in questions_of(source)]
    inputs = replace(inputs, corpus=without_quiz(inputs.corpus, given))
    settings, corpus = inputs.settings, inputs.corpus
    if (material := material_to_study(inputs, record)) is None:
        if settings.teacher != "auto":
            warn("--teacher does nothing, since this run does not study. To have it study, pass --study on.")
        return Studied(inputs, Quizzes(given), {})
    assert inputs.base
    inherited = cluster.from_main(lambda: inherited_by(material, settings))
    written = cluster.from_main(
        lambda: write_questions(material, inherited, inputs, artifacts, run), may_take_days=True
    )
    by_passage = store.by_passage(material.studied) | written.questions
    questions = divide(itertools.chain(*by_passage.values()), given, material.faq)
    if not questions.held_out:
        raise UserError(
            "There is too little to study in {label}. Give more text.", label=corpus.sources["data"][0].label
        )
    known = cluster.from_main(lambda: known_facts(questions, inherited, inputs, artifacts), may_take_days=True)
    answers = {questions.facts[at][0].answers[0] for at in known if at < len(questions.facts)}
    curriculum = Curriculum(questions, material.others, answers, inputs.base.tokenizer, settings.seed)
    tell(
        "The run studies {facts:,} {facts:fact|facts}, of which {new:,} {new:is|are} new to the base.",
        facts=len(questions.facts),
        new=len(questions.facts) - len(known),
    )
    tell_of_faq(len(material.faq), len(questions.faq))
    held_out = [curriculum.prefaced(it).as_passage() for it in questions.held_out]
    validation = Source(title=Message("the held-out questions")).with_parts([lambda: iter(held_out)])
    sources = {
        # Every fact is asked for equally often, so no file, such as one of questions, outweighs the others.
        "data": [replace(corpus.sources["data"][0].with_parts(curriculum.parts()), sizes=Counter())],
        "eval_data": corpus.sources["eval_data"] or [validation],
    }
    changed = [it for it in questions.held_out if it.answers[0] not in answers] if known else []
    corrected = list(filter(is_correction, itertools.chain(*questions.facts)))
    seconds = cluster.from_main(lambda: time.monotonic() - started)  # all must work out the same number of steps
    return Studied(
        replace(inputs, corpus=replace(corpus, sources=corpus.sources | sources), stage="sft", is_studying=True),
        Quizzes(given, as_quiz(questions.held_out), as_quiz(changed), questions.held_out_unanswered, corrected),
        {store.SEALED_FILE: store.sealed(with_corrections(by_passage)), KNOWN_FILE: orjson.dumps(known)},
        written.teacher,
        seconds + (0 if run else written.teacher.seconds or 0),
    )


def tell_of_faq(given: int, studied: int) -> None:
    if studied:
        tell("It also studies {count:,} {count:row|rows} with your own question and answer.", count=studied)
    if given > studied:
        tell(
            "Left out: {count:,} {count:row|rows} of yours, which a correction replaces or a dash as answer removes.",
            count=given - studied,
        )


def without_quiz(corpus: Corpus, quiz: list[Question]) -> Corpus:
    """No example that asks one of its questions is trained on, however it spells or answers that."""
    if not quiz:
        return corpus
    is_in_quiz = asks_any_of(quiz)
    if count := sum(is_in_quiz(it) for source in corpus.trained_on if source.characters for it in source.in_order()):
        tell("Left out: {count:,} {count:example|examples} with a question of the quiz.", count=count)
    kept = {role: [it.without(is_in_quiz) for it in corpus.sources[role]] for role in ("data", "replay_data")}
    return replace(corpus, sources=corpus.sources | kept)


def as_quiz(questions: list[Question]) -> list[Question]:
    """A reply needs only the words that were asked for."""
    return [it._replace(answers=(it.asked_for,)) for it in questions]


def material_to_study(inputs: Inputs, record: Record) -> Material | None:
    settings, [source, *_] = inputs.settings, inputs.corpus.sources["data"]
    is_automatic = settings.study == "auto"
    if settings.study == "off" or (is_automatic and (record.resolved or not suits_studying(inputs))):
        return None
    if inputs.base and inputs.base.context < SHORTEST_CONTEXT:
        if is_automatic:
            return None
        raise UserError("Studying needs a context of {count} tokens. Choose another base.", count=SHORTEST_CONTEXT)
    if source.characters is None:
        raise UserError("{label} is streamed, and too large to study. Give --max-documents.", label=source.label)
    most = MOST_ON_CPU if inputs.device.type == "cpu" else MOST_ON_GPU
    if is_automatic and not has_documents(source.in_order()):
        return None
    if is_automatic and (size := characters_to_study(source.in_order())) > most:
        caveat(
            "The data has about {words:,} words, and studying over {most:,} takes many hours. So its documents are "
            "trained on as text, and the model will not answer questions on them. Give less, use a GPU, or pass "
            "--study on.",
            words=size // CHARACTERS_IN_WORD,
            most=most // CHARACTERS_IN_WORD,
        )
        return None
    material = material_in(source.in_order(), joins_parts=settings.split_on != "file")
    if material.passages or material.studied:
        return None if is_automatic and material.is_mostly_code else material
    if is_automatic:
        return None
    raise UserError("{label} has no documents to study. Leave out --study.", label=source.label)


def suits_studying(inputs: Inputs) -> bool:
    settings, base = inputs.settings, inputs.base
    can_chat = base is not None and base.tokenizer.has_chat_template and base.decoder_start is None
    is_otherwise_meant = settings.stage != "auto" or inputs.stage not in ("pretrain", "sft") or settings.shapes_data
    return can_chat and all(map(is_local, settings.data)) and not is_otherwise_meant


def earlier_result(settings: Settings) -> ModelFiles:
    return locate([settings.base, *settings.adapter][-1])


def inherited_by(material: Material, settings: Settings) -> store.ByPassage:
    """For an update: the questions that the base studied, on those passages that are still the same."""
    file = earlier_result(settings).first(store.SEALED_FILE)
    passages = [*material.passages, *dict.fromkeys(map(passage_of, material.studied))]
    return store.unsealed(file.read_bytes() if file else None, passages)


def write_questions(
    material: Material, inherited: store.ByPassage, inputs: Inputs, artifacts: dict[str, bytes], run: Run | None
) -> Written:
    own = store.unsealed(artifacts.get(store.SEALED_FILE), material.unstudied)
    renamed = (it.source for it in material.unstudied if it.key not in own and facts_in(it))
    if store.SEALED_FILE in artifacts and (name := next(renamed, None)):
        raise UserError(
            "{name} had another name when the run began, and its questions go by that. Rename it back.", name=name
        )
    if run:
        manifest.claim(run, [run.study_path])
    path = run.study_path if run else None
    return questions_for(material.unstudied, inherited | own, path, inputs.settings, inputs.base, inputs.device)


def known_facts(
    questions: Divided, inherited: store.ByPassage, inputs: Inputs, artifacts: dict[str, bytes]
) -> list[int]:
    """The places of those that need only be rehearsed. The base is asked each that it has not studied in full."""
    if KNOWN_FILE in artifacts:
        return orjson.loads(artifacts[KNOWN_FILE])
    assert inputs.base
    shares = [link.get("studied", 0) for link in earlier_result(inputs.settings).lineage().get("chain", [])]
    if not any(shares):
        return []
    learned = {it.answers for group in inherited.values() for it in group} if shares[-1] >= ENOUGH_STUDIED else set()
    known = {at for at, group in enumerate(questions.facts) if group[0].answers in learned}
    if inputs.settings.parallel != "fsdp":  # where the whole base may not fit on one device
        unsure = [(at, it) for at, group in enumerate(questions.facts) if at not in known for it in group[:3]]
        with phase("known_facts"):
            replies = replies_of(inputs.base.place(inputs.device), [question for _, question in unsure])
        known |= {at for (at, it), reply in zip(unsure, replies, strict=True) if holds(reply, it.answers[0])}
    return sorted(known)
