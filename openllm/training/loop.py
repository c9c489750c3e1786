"""The step loop."""

from openllm.data.advice import MANY_PASSES, warn_of_passes
from openllm.data.stream import Batches, Step
from openllm.messages import UserError, tell, warn
from openllm.runs.progress import Progress
from openllm.system import cluster
from openllm.system.device import peak_memory_bytes
from openllm.training.evaluator import DivergedError
from openllm.training.learner import Learner
from openllm.training.prepare import Prepared
from openllm.training.saver import Saver
from openllm.training.stopping import Stop

MOST_BAD_STEPS = 10


def train(prepared: Prepared, saver: Saver, progress: Progress, stop: Stop) -> bool:
    """Returns whether the run came to its end, rather than being stopped."""
    settings, learner, evaluator, pacer = prepared.settings, prepared.learner, prepared.evaluator, prepared.pacer
    if learner.steps_done == 0:
        progress.record(evaluator.record(0))
    while learner.steps_done < settings.steps and not evaluator.out_of_patience(settings.patience):
        batch = next_batch(prepared.batches, saver, stop)
        if batch is None:
            return False
        line = learner.step(batch, pacer.rate())
        step = learner.steps_done
        progress.record(line, peak_memory_bytes(learner.model.device))
        note_pass(batch.epoch + 1, prepared.batches, progress)
        went_back = pacer.watch()
        check_health(learner, settings.steps)
        if step % settings.eval_every == 0 or step == settings.steps:
            progress.record(evaluator.record(step))
        if went_back or saver.is_due(step):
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


def note_pass(number: int, batches: Batches, progress: Progress) -> None:
    if number > (earlier := progress.status.get("data_pass", 1)):
        progress.update(data_pass=number)
        if number.bit_length() > earlier.bit_length():  # ever more rarely, for tiny data
            tell("The data has ended, so another pass over it begins: pass {number}.", number=number)
        if earlier <= MANY_PASSES and batches.streams[0].source.characters is None:  # else it was foreseen
            warn_of_passes(number)


def check_health(learner: Learner, steps: int) -> None:
    if learner.bad_steps >= min(MOST_BAD_STEPS, steps):
        raise DivergedError(learner.steps_done)
    if learner.bad_steps == 1:
        warn(
            "The loss was not a number (NaN) at step {steps_done}; such steps are skipped.",
            steps_done=learner.steps_done,
        )
