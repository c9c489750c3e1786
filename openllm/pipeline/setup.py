"""From a plan to the parts that carry it out."""

from typing import NamedTuple

from openllm.data.batching.conversations import request_ids
from openllm.data.batching.stream import Batches
from openllm.hub.model_files import locate
from openllm.inference.base_cache import BaseCache
from openllm.inference.own_text import OwnTextSampler
from openllm.models.micro_batches import MicroBatches
from openllm.pipeline.plan import Prepared
from openllm.pipeline.resources import has_room_for_head
from openllm.settings.flags import MODEL_SETTINGS, names_in
from openllm.system import cluster
from openllm.training.objectives.anchor import Anchored
from openllm.training.objectives.interface import Objective, objective_of
from openllm.training.trainer import Trainer

SHIFTED_GROUPS = 4  # in a sequence


class Setup(NamedTuple):
    objective: Objective  # the stage's own; the trainer's has the anchor too
    trainer: Trainer
    batches: Batches
    sampler: OwnTextSampler | None  # of text like the base's, if the run can forget


def set_up(prepared: Prepared) -> Setup:
    """Nothing slow is done here, and it can be done again: timing a plan does so."""
    (inputs, *_), model, held_out, plan = prepared
    settings, batching, kind = prepared.settings, plan.batching, objective_of(plan.stage)
    if settings.shift_attention:
        model.shift_attention(batching.pack_length // SHIFTED_GROUPS)
    if plan.compiles:
        model.compile_layers()
    micro_batches = MicroBatches(batching.pack_length, batching.micro_batch_size)
    trained = objective = kind(model, settings, micro_batches)
    can_forget = inputs.base is not None and model.decoder_start is None and objective.keeps_language
    sampler = OwnTextSampler(model, settings, inputs.is_studying, cache_of(prepared)) if can_forget else None
    if sampler and plan.anchor:
        trained = Anchored(objective, plan.anchor, sampler, has_room_for_head(model, settings, micro_batches))
    encoder = kind.encoder(model, settings, batching.pack_length, batching.seq_len)
    batches = inputs.corpus.batches(encoder, held_out.keys, batching.sequences)
    objective.check(batches)
    return Setup(objective, Trainer(trained, settings), batches, sampler)


def cache_of(prepared: Prepared) -> BaseCache:
    """What a model writes may quote its data, so only a public one that no run has trained leaves anything."""
    inputs, model = prepared.inputs, prepared.model
    is_fine_tuned = bool(model.origin.chain) and inputs.settings.base != "demo"
    names = {name for setting in MODEL_SETTINGS for name in names_in(inputs.settings, setting)} - {"demo", "scratch"}
    is_private = any((found := locate(name).snapshot) is None or found.private for name in names)
    if (
        is_fine_tuned
        or is_private
        or cluster.size() > 1
        or model.origin.learned_tokens
        or inputs.settings.trust_remote_code
    ):
        return BaseCache()
    files = [inputs.fingerprints.get(setting) for setting in MODEL_SETTINGS]
    settings = inputs.settings.model_dump(include={*MODEL_SETTINGS, "quantize", "precision", "add_layers"})
    day = model.tokenizer.has_chat_template and request_ids(model.tokenizer, "?")  # some templates write the date
    return BaseCache((files, sorted(settings.items()), model.device.type, day))
