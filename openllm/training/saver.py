"""When a run saves, and what goes into its checkpoint."""

import logging
import time

from openllm import checkpoint, cluster
from openllm.checkpoint import Checkpoint
from openllm.hub.branch import Uploader
from openllm.run import Run
from openllm.training.prepare import Parts

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, run: Run | None, parts: Parts, latest: Checkpoint | None) -> None:
        self.run, self.parts, self.latest = run, parts, latest
        self.saved_at, settings = time.monotonic(), parts.settings
        self.uploader = None
        if run and settings.push_to:
            exported = 2 * sum(weight.nbytes for weight in parts.learner.model.parameters())
            self.uploader = Uploader(settings.push_to, run, 60 * settings.upload_minutes, exported)
        if self.uploader and latest:
            self.uploader.offer(latest.path)  # the break may have come before its upload

    def is_due(self, step: int) -> bool:
        settings = self.parts.settings
        by_clock = cluster.from_main(lambda: time.monotonic() - self.saved_at >= 60 * settings.save_minutes)
        return by_clock or step % settings.save_every == 0 or self.parts.examiner.is_best(step)

    def save(self) -> None:
        """Unless this step is saved already, or its weights are in doubt."""
        learner = self.parts.learner
        in_doubt = learner.bad_steps and not self.parts.examiner.has_examined(learner.steps_done)
        if in_doubt or learner.steps_done == (self.latest.step if self.latest else 0):
            return
        weights, optimizer = learner.tensors()
        tensors = {checkpoint.WEIGHTS: weights, checkpoint.OPTIMIZER: optimizer}
        self.latest, self.saved_at = cluster.from_main(lambda: self._write(tensors)), time.monotonic()

    def _write(self, tensors: dict) -> Checkpoint:
        run, parts, best = self.run, self.parts, self.parts.examiner.scorecard.best
        assert run
        state = {
            "learner": parts.learner.state_dict(),
            "longest_evaluated": parts.learner.model.longest_evaluated,
            "batches": parts.batches.state_dict(),
            "scorecard": parts.examiner.scorecard.model_dump(mode="json"),
        }
        # Every new best is saved at once, so the checkpoint before holds its weights.
        is_earlier = best and best.step < parts.learner.steps_done
        earlier_best = self.latest.weights_of(best.step) if best and is_earlier and self.latest else None
        saved = checkpoint.write(run, state, tensors, earlier_best, parts.learned_tokenizer)
        log.info(f"Saved checkpoint {saved.path.name}.")
        if parts.record.fruitless_resumes:
            parts.record.fruitless_resumes = 0
            run.save_record(parts.record)
        if self.uploader:
            self.uploader.offer(saved.path)
        sending = self.uploader.sending if self.uploader else None
        checkpoint.prune(run, also_keep=[checkpoint.folder_for(run, best.step) if best else None, sending])
        return saved
