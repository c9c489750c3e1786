"""When a run saves, and what goes into its checkpoint."""

import time

from openllm.messages import tell
from openllm.runs import checkpoint
from openllm.runs.branch import Uploader
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.folder import Run
from openllm.system import cluster
from openllm.training.prepare import Prepared


class Saver:
    def __init__(self, run: Run | None, prepared: Prepared, latest: Checkpoint | None) -> None:
        self.run, self.prepared, self.latest = run, prepared, latest
        self.saved_at, settings = time.monotonic(), prepared.settings
        self.uploader = None
        if run and settings.push_to:
            exported = 2 * sum(weight.nbytes for weight in prepared.learner.model.parameters())
            self.uploader = Uploader(settings.push_to, run, 60 * settings.upload_minutes, exported)
        if self.uploader and latest:
            self.uploader.offer(latest.path)  # the break may have come before its upload

    def is_due(self, step: int) -> bool:
        settings = self.prepared.settings
        by_clock = cluster.from_main(lambda: time.monotonic() - self.saved_at >= 60 * settings.save_minutes)
        return by_clock or step % settings.save_every == 0 or self.prepared.evaluator.is_best(step)

    def save(self) -> None:
        """Unless this step is saved already, or its weights are in doubt."""
        learner = self.prepared.learner
        in_doubt = learner.bad_steps and not self.prepared.evaluator.has_examined(learner.steps_done)
        if in_doubt or learner.steps_done == (self.latest.step if self.latest else 0):
            return
        weights, optimizer = learner.tensors()
        tensors = {checkpoint.WEIGHTS: weights, checkpoint.OPTIMIZER: optimizer}
        self.latest, self.saved_at = cluster.from_main(lambda: self._write(tensors)), time.monotonic()

    def _write(self, tensors: dict) -> Checkpoint:
        run, prepared, best = self.run, self.prepared, self.prepared.evaluator.scorecard.best
        assert run
        state = {
            "learner": prepared.learner.state_dict(),
            "longest_evaluated": prepared.learner.model.longest_evaluated,
            "batches": prepared.batches.state_dict(),
            "scorecard": prepared.evaluator.scorecard.model_dump(mode="json"),
        }
        # Every new best is saved at once, so the checkpoint before holds its weights.
        is_earlier = best and best.step < prepared.learner.steps_done
        earlier_best = self.latest.weights_of(best.step) if best and is_earlier and self.latest else None
        saved = checkpoint.write(run, state, tensors, earlier_best, prepared.learned_tokenizer)
        tell("Saved checkpoint {name}.", name=saved.path.name)
        if prepared.record.fruitless_resumes:
            prepared.record.fruitless_resumes = 0
            run.save_record(prepared.record)
        if self.uploader:
            self.uploader.offer(saved.path)
        sending = self.uploader.sending if self.uploader else None
        checkpoint.prune(run, also_keep=[checkpoint.folder_for(run, best.step) if best else None, sending])
        return saved
