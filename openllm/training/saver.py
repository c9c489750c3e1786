"""When a run saves, and what goes into its checkpoint."""

import time
from contextlib import nullcontext
from typing import Any

from openllm.messages import tell
from openllm.runs import checkpoint, lifecycle
from openllm.runs.branch import Uploader
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.folder import Run
from openllm.system import cluster
from openllm.training.prepare import Prepared
from openllm.training.tensors import write_tensors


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
        in_doubt = learner.bad_steps and not self.prepared.evaluator.has_evaluated(learner.steps_done)
        if in_doubt or learner.steps_done == (self.latest.step if self.latest else 0):
            return
        state = {name: owner.state_dict() for name, owner in self.prepared.owners_of_state().items()}
        with checkpoint.writing(self.run, state, self.prepared.kept) if self.run else nullcontext() as own:
            draft = cluster.from_main(lambda: own)
            assert draft
            write_tensors(draft / checkpoint.WEIGHTS, learner.weights)
            write_tensors(draft / checkpoint.OPTIMIZER, learner.optimizer.tensors())
            # Every new best is saved at once, so the checkpoint before holds its weights.
            best = self.prepared.evaluator.scorecard.best
            if self.run and best and best.step < learner.steps_done and self.latest:
                checkpoint.copy_tensors(self.latest.weights_of(best.step), draft / checkpoint.BEST)
        self.latest, self.saved_at = cluster.from_main(lambda: self._announce(state)), time.monotonic()

    def finish_uploads(self) -> None:
        if self.uploader:
            self.uploader.close()

    def _announce(self, state: dict[str, Any]) -> Checkpoint:
        run, best = self.run, self.prepared.evaluator.scorecard.best
        assert run
        saved = Checkpoint(checkpoint.folder_for(run, self.prepared.learner.steps_done), state)
        tell("Saved checkpoint {name}.", name=saved.path.name)
        lifecycle.note_checkpoint(run)
        if self.uploader:
            self.uploader.offer(saved.path)
        sending = self.uploader.sending if self.uploader else None
        checkpoint.prune(run, also_keep=[checkpoint.folder_for(run, best.step) if best else None, sending])
        return saved
