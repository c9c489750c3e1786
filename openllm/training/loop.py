"""The step loop."""

import logging

from openllm import cluster
from openllm.data.stream import Batches, Step
from openllm.errors import UserError
from openllm.models.device import peak_memory_bytes
from openllm.optim import learning_rate_at
from openllm.progress import Progress
from openllm.training.learner import MOST_BAD_STEPS, Learner
from openllm.training.prepare import Parts
from openllm.training.saver import Saver
from openllm.training.stopping import Stop

log = logging.getLogger(__name__)


def train(parts: Parts, saver: Saver, progress: Progress, stop: Stop) -> bool:
    """Returns whether the run came to its end, rather than being stopped."""
    settings, learner, examiner = parts.settings, parts.learner, parts.examiner
    if learner.steps_done == 0:
        progress.record(examiner.examine(learner.model, 0).metrics_line())
    while learner.steps_done < settings.steps and not examiner.out_of_patience(settings.patience):
        batch = next_batch(parts.batches, saver, stop)
        if batch is None:
            return False
        line = learner.step(batch, learning_rate_at(learner.steps_done, settings))
        step = learner.steps_done
        progress.record(line, peak_memory_bytes(learner.device))
        note_pass(batch, progress)
        if step % settings.eval_every == 0 or step == settings.steps:
            evaluation = examiner.examine(learner.model, step)
            progress.record(evaluation.metrics_line())
            learner.bad_steps = 0 if examiner.is_best(step) else max(learner.bad_steps, not evaluation.is_finite)
        check_health(learner, is_last=step == settings.steps)
        if saver.is_due(step):
            saver.save()
    return True


def next_batch(batches: Batches, saver: Saver, stop: Stop) -> Step | None:
    """None if the run should stop. It can stop, and it saves, even while the data does not come."""
    while not (batches.wait(0.2) or stop.requested):
        pass
    if any(cluster.from_all(stop.requested)):
        return None
    try:
        return batches.next_step()
    except UserError:
        if cluster.size() == 1:
            saver.save()
        raise


def note_pass(batch: Step, progress: Progress) -> None:
    if batch.epoch + 1 > (earlier := progress.status.get("data_pass", 1)):
        progress.status["data_pass"] = batch.epoch + 1
        if (batch.epoch + 1).bit_length() > earlier.bit_length():  # ever more rarely, for tiny data
            log.info(f"The data has ended, so another pass over it begins: pass {batch.epoch + 1}.")


def check_health(learner: Learner, is_last: bool) -> None:
    if learner.bad_steps >= (1 if is_last else MOST_BAD_STEPS):
        raise UserError(
            f"The loss is not a number (NaN) at step {learner.steps_done}, and skipping steps did not help. "
            "The last good checkpoint is kept. Start again with a lower --learning-rate, or with --precision fp32."
        )
    if learner.bad_steps == 1:
        log.warning(f"The loss was not a number (NaN) at step {learner.steps_done}; such steps are skipped.")
