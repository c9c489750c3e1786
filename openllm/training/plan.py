"""What a run will cost, from a few real steps. Nothing is written or uploaded."""

import time
from typing import Any

from openllm.messages.notices import heard_by
from openllm.runs import destination
from openllm.runs.folder import Record
from openllm.runs.progress import Progress
from openllm.settings import Settings
from openllm.system import cluster, device, machine
from openllm.training import demo, length
from openllm.training.learner import Learner
from openllm.training.prepare import prepare
from openllm.training.resources import trained_bytes
from openllm.training.timing import Estimate

DISK_BYTES_PER_SECOND = 4e8  # assumed, since nothing may be written; saving is a small share of any run
EXPORT_SECONDS = 2


def plan(settings: Settings, started: float) -> dict[str, Any]:
    """`started` is from before torch was imported, which a run pays for too."""
    progress = Progress(None)
    with cluster.joined(), heard_by(progress):
        demo.make_base_if_named(settings)
        prepared = prepare(settings, Record())
        settings, learner, model = prepared.settings, prepared.learner, prepared.learner.model
        name = destination.automatic_name(model.origin.family, model.origin.steps + settings.steps, settings)
        repo_id = None
        if settings.push_to:
            repo_id = destination.choose(settings.push_to, name, prepared.record.run_id, settings.overwrite)
        preparing = time.monotonic() - started
        estimate = Estimate(
            settings, learner, prepared.batches, prepared.evaluator, prepared.corpus.batching, prepared.writer
        )
        running = estimate.seconds_for(settings.steps)
        passes = length.passes_over_data(settings.steps, prepared.corpus, prepared.batches)
        drawn = [prepared.batches.next_step().tokens for _ in range(min(settings.steps, 20))]
    seconds, price = preparing + running + seconds_to_write(learner, settings, running), machine.dollars_per_hour()
    return {
        "seconds": round(seconds, 1),
        "peak_memory_bytes": device.peak_memory_bytes(model.device),
        "tokens": round(settings.steps * sum(drawn) / len(drawn)),
        "passes": passes and round(passes, 2),
        "warnings": progress.warnings,
        "steps": settings.steps,
        "stage": settings.stage,
        "anchor": settings.anchor,
        "seconds_per_step": round(estimate.timing.step, 4),
        "dollars": None if price is None else round(price * seconds / 3600, 2),
        "repo_id": repo_id,
        "automatic_name": name,
        "device": device.describe(model.device, model.precision),
    }


def seconds_to_write(learner: Learner, settings: Settings, running: float) -> float:
    saves = max(1, settings.steps / min(settings.save_every, settings.eval_every), running / 60 / settings.save_minutes)
    weights = trained_bytes(learner.model)
    return (saves * (weights + learner.optimizer.state_bytes()) + 2 * weights) / DISK_BYTES_PER_SECOND + EXPORT_SECONDS
