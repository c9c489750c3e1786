"""What a run will cost, from a few real steps. Nothing is written or uploaded."""

import time
from typing import Any

import psutil

from openllm.messages.notices import heard_by
from openllm.runs import destination
from openllm.runs.folder import Record
from openllm.runs.progress import Progress
from openllm.settings.asked import Settings
from openllm.system import cluster, device, machine
from openllm.training import demo, trials
from openllm.training.prepare import Prepared, passes_over_data, prepare
from openllm.training.resources import state_copies, trained_bytes

DISK_BYTES_PER_SECOND = 4e8  # assumed, since nothing may be written; saving is a small share of any run
EXPORT_SECONDS = 2
USUAL_TRIALS = 3.5


def plan(settings: Settings) -> dict[str, Any]:
    progress = Progress(None)
    with cluster.joined(), heard_by(progress):
        demo.make_base_if_named(settings)
        prepared = prepare(settings, Record())
        settings, learner = prepared.settings, prepared.learner
        repo_id = None
        if settings.push_to:
            name = destination.automatic_name(learner.model.origin.family, learner.model.origin.steps, settings)
            repo_id = destination.choose(settings.push_to, name, prepared.record.run_id, settings.overwrite)
        preparing = time.time() - psutil.Process().create_time()
        step = trials.seconds_per_step(learner, prepared.batches)
        seconds = preparing + running_seconds(
            prepared, step, trials.seconds_per_evaluation(learner, prepared.evaluator)
        )
        passes = passes_over_data(prepared.batches, settings)
        drawn = [prepared.batches.next_step().tokens for _ in range(min(settings.steps, 20))]
    price, is_auto = machine.dollars_per_hour(), settings.learning_rate == "auto"
    return {
        "seconds": round(seconds, 1),
        "peak_memory_bytes": device.peak_memory_bytes(learner.device) + trained_bytes(learner.model) * is_auto,
        "tokens": round(settings.steps * sum(drawn) / len(drawn)),
        "passes": passes and round(passes, 2),
        "warnings": progress.warnings,
        "steps": settings.steps,
        "seconds_per_step": round(step, 4),
        "dollars": None if price is None else round(price * seconds / 3600, 2),
        "repo_id": repo_id,
        "device": device.describe(learner.device, learner.dtype),
    }


def running_seconds(prepared: Prepared, step: float, evaluation: float) -> float:
    settings = prepared.settings
    steps = settings.steps + USUAL_TRIALS * trials.trial_steps(settings) * (settings.learning_rate == "auto")
    evaluations = 1 + -(-settings.steps // settings.eval_every)
    saves = max(
        settings.steps / min(settings.save_every, settings.eval_every), steps * step / 60 / settings.save_minutes
    )
    written = trained_bytes(prepared.learner.model) * (max(saves, 1) * (1 + state_copies(settings)) + 2)
    return steps * step + evaluations * evaluation + written / DISK_BYTES_PER_SECOND + EXPORT_SECONDS
