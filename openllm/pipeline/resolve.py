"""Resolve: from what was asked to one frozen `RunPlan`. A value that was given, or stored by the run, stands."""

import math
from importlib.util import find_spec

from openllm.data.advice import warn_of_epochs
from openllm.data.batching.encoder import Encoder
from openllm.data.passages import in_groups
from openllm.data.splits.choose import HeldOut
from openllm.messages import UserError, caveat, tell
from openllm.models.interface import LanguageModel
from openllm.models.methods.editing import is_edited
from openllm.pipeline import resources
from openllm.pipeline.estimate import Estimate
from openllm.pipeline.ingest import Inputs
from openllm.pipeline.plan import Prepared, RunPlan
from openllm.pipeline.study import Studied
from openllm.runs.record import Record
from openllm.settings import Batching, Schedule, Settings, length
from openllm.settings.resolved import default_warmup
from openllm.system import cluster
from openllm.training.objectives.anchor import AUTOMATIC_WEIGHT
from openllm.training.objectives.interface import Objective, objective_of

OPENLLM_RATE = 3e-4
RATE_TIMES_WIDTH, LORA_FACTOR = 0.1, 5
STUDY_FACTOR, EDITING_FACTOR, STUDY_ANCHOR = 2, 10, 2.0
MEASURED_CHARACTERS = 2 * 10**6  # in larger data, the longest conversation is not looked for
EXACT_EPOCH_BLOCKS = 20
COMPILE_FROM_OPERATIONS = 1e17  # about five minutes of an H100; on a shorter run, compiling costs more than it saves
COMPILE_FROM_MINUTES = 5


def resolve(studied: Studied, model: LanguageModel, held_out: HeldOut, record: Record) -> RunPlan:
    """Takes the inputs, the model at step 0 and the held-out text. With --minutes it times some steps."""
    inputs = studied.inputs
    settings, objective = inputs.settings, objective_of(inputs.stage)
    seq_len = settings.seq_len or longest_example(inputs, model)
    encoder = objective.encoder(model, settings, inputs.pack_length, seq_len)
    work = length.Workload(
        sequences_per_epoch(inputs, encoder, held_out),
        length.CPU if model.device.type == "cpu" else length.GPU,
        cluster.size(),
        objective.fewest_sequences,
        inputs.is_openllms_own_job,
        inputs.is_studying,
    )
    batch_size, accumulation = length.step_size(settings, work)
    sequences = record.sequences_per_step or batch_size * accumulation * cluster.size()
    micro_batch_size = resources.fitting_micro_batch(model, settings, inputs.pack_length, batch_size)
    rate, searches_rate = learning_rate(inputs, model, objective)

    def plan_for(steps: int) -> RunPlan:
        warmup = default_warmup(steps) if settings.warmup_steps is None else settings.warmup_steps
        batching = Batching(inputs.pack_length, seq_len, sequences, micro_batch_size)
        return RunPlan(
            stage=inputs.stage,
            is_studying=inputs.is_studying,
            batching=batching,
            batch_size=batch_size,
            accumulation=accumulation,
            replay_fraction=inputs.corpus.replay_fraction,
            schedule=Schedule(steps, warmup, rate, settings.schedule),
            searches_rate=searches_rate,
            anchor=anchor_weight(inputs, model, objective),
            precision=model.precision,
            compiles=compiles(model, settings, steps * batching.tokens),
            added_tokens=model.origin.learned_tokens,
            epochs=steps * sequences / (work.sequences_per_epoch or math.inf),
            badam_interval=resources.optimizer_of(model, settings).interval_for(steps),
        )

    if settings.minutes:
        steps = Estimate.timed(Prepared(studied, model, held_out, plan_for(1))).steps_within(
            60 * settings.minutes - studied.seconds
        )
    elif (steps := length.steps_for(settings, work, sequences) or 0) == 0:
        raise UserError("--epochs needs the data's size, and a stream has none. Use --steps, or --max-documents.")
    plan = plan_for(steps)
    tell_of(plan, inputs, model, encoder)
    return plan


def longest_example(inputs: Inputs, model: LanguageModel) -> int:
    """Conversations and pairs stay whole, up to the base's context and as far as memory allows."""
    settings, objective, sources = inputs.settings, objective_of(inputs.stage), inputs.corpus.trained_on
    if not inputs.corpus.has_examples():
        return inputs.pack_length
    most = resources.fitting_example(model, settings, inputs.pack_length, objective.windows_per_example)
    if sum(source.size_in_all or math.inf for source in sources) > MEASURED_CHARACTERS:
        return most
    encoder = objective.encoder(model, settings, most)
    groups = (group for source in sources for group in in_groups(source.in_order(), 2**16))
    longest = max(map(encoder.longest_of, groups)) + objective.sampled_tokens(settings)
    return most if encoder.too_long else max(inputs.pack_length, longest)


def sequences_per_epoch(inputs: Inputs, encoder: Encoder, held_out: HeldOut) -> float | None:
    """How many are drawn, with the replay, until as much new text has come as there is."""
    corpus = inputs.corpus
    streams = corpus.streams(encoder, held_out.keys)[: len(corpus.sources["data"])]
    counts = [stream.sequences_per_epoch(EXACT_EPOCH_BLOCKS if inputs.settings.epochs else 4) for stream in streams]
    if 0 in counts:
        raise UserError(streams[counts.index(0)].why_it_is_empty())
    return None if None in counts else sum(filter(None, counts)) / (1 - corpus.replay_fraction)


def learning_rate(inputs: Inputs, model: LanguageModel, objective: type[Objective]) -> tuple[float, bool]:
    """The peak rate, and whether it is only a first guess. Wider models take lower rates, and adapters higher."""
    asked = inputs.settings.learning_rate
    guess = RATE_TIMES_WIDTH / model.embedding().weight.shape[1] * objective.rate_factor
    guess *= LORA_FACTOR if inputs.settings.method == "lora" else 1
    if inputs.is_studying:
        guess *= EDITING_FACTOR if any(map(is_edited, model.parameters())) else STUDY_FACTOR
    if asked is not None:
        return (guess, True) if asked == "auto" else (asked, False)
    if not objective.teaches_text or inputs.is_studying:  # facts take longer to sink in than a trial lasts
        return float(f"{guess:.{1 + inputs.is_studying}g}"), False
    return (OPENLLM_RATE, False) if inputs.has_openllm_base else (guess, True)


def anchor_weight(inputs: Inputs, model: LanguageModel, objective: type[Objective]) -> float:
    asked = inputs.settings.anchor
    can_anchor = model.decoder_start is None and objective.keeps_language and inputs.base is not None
    if asked == "auto":
        weight = STUDY_ANCHOR if inputs.is_studying else AUTOMATIC_WEIGHT
        return weight if can_anchor and objective.teaches_text and not inputs.is_openllms_own_job else 0.0
    if asked and not can_anchor:
        raise UserError("--anchor needs a model that continues text, and this is none. Leave it out.")
    return asked


def compiles(model: LanguageModel, settings: Settings, tokens: int) -> bool:
    if settings.compile != "auto" or model.device.type != "cuda" or not find_spec("triton"):  # Windows has none
        return settings.compile == "on"
    if settings.minutes:
        return settings.minutes > COMPILE_FROM_MINUTES
    return 6 * sum(weight.numel() for weight in model.parameters()) * tokens > COMPILE_FROM_OPERATIONS * cluster.size()


def tell_of(plan: RunPlan, inputs: Inputs, model: LanguageModel, encoder: Encoder) -> None:
    settings, steps = inputs.settings, plan.schedule.steps
    if settings.steps != steps:
        tell("That comes to {steps:,} {steps:step|steps}.", steps=steps)
    if inputs.is_studying and plan.epochs < 0.5:
        caveat(
            "This is {share:.0%} of the steps that the documents need, so the model will answer less.",
            share=plan.epochs,
        )
    elif 0 < plan.epochs < 1 and not (
        settings.steps or settings.epochs or settings.minutes or inputs.is_openllms_own_job or inputs.is_studying
    ):
        caveat(
            "The data is large, so this run reads {share:.0%} of it. For all of it, give --epochs 1.", share=plan.epochs
        )
    if encoder.too_long:
        caveat(encoder.too_long_notice())
    warn_of_epochs(plan.epochs)
    resources.optimizer_of(model, settings).check_reach(steps)
