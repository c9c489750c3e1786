"""Learning from single responses that are labelled good or bad (Ethayarajh et al., 2024)."""

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from openllm.data.batching.packing import IGNORED, Example, Pack, Window
from openllm.data.batching.stream import Batches, Step
from openllm.data.splits.eval_set import EvalSet
from openllm.data.splits.holdout import scattered
from openllm.evaluation.scores import Score, Scores
from openllm.messages import UserError, tell
from openllm.models.interface import LanguageModel
from openllm.models.micro_batches import MicroBatches
from openllm.settings import Batching
from openllm.settings.groups import ObjectiveSettings
from openllm.system.device import to_device
from openllm.training.objectives.interface import Ahead, Term, Update, Work
from openllm.training.objectives.preferences import Preference, Reference, accuracy, sums_by_response

BALANCED = 4 / 3  # labels within this ratio weigh the same


def label_losses(ratios: Tensor, labels: Tensor, kl: float, beta: float) -> Tensor:
    """`ratios` are each response's log-probability less the base's."""
    return 1 - torch.sigmoid(beta * torch.where(labels, ratios - kl, kl - ratios))


def mismatched(examples: list[Example], length: int) -> list[Example]:
    """Each prompt with the response of the example before it, on which the KL from the base is estimated."""
    made = []
    for example, other in zip(examples, [examples[-1], *examples[:-1]], strict=True):
        own, response = example.windows[0], other.windows[0].targets[other.windows[0].targets != IGNORED]
        prompt = own.inputs[: int(np.argmax(own.targets != IGNORED)) + 1]
        ids = np.concatenate([prompt, response])[: length + 1]
        targets = np.where(np.arange(len(ids) - 1) < len(prompt) - 1, IGNORED, ids[1:])
        made.append(Example((Window(ids[:-1], targets, own.source),)))
    return made


def labels_in(batches: Batches) -> Iterator[bool]:
    passages = (it for stream in batches.streams for it in itertools.islice(scattered(stream.source), 10**5))
    return ((passage.details or {})["label"] for passage in passages)


class Kto(Preference):
    def __init__(self, model: LanguageModel, settings: ObjectiveSettings, micro_batches: MicroBatches) -> None:
        super().__init__(model, settings, micro_batches)
        self.reference = Reference(model, micro_batches)
        self.label_weights = {True: 1.0, False: 1.0}

    def updates(self, step: Step, steps_done: int) -> Iterator[Update]:
        with self.model.autocast():
            kl = self.kl(mismatched([example for [example] in step.packs], self.model.context), "training")

        def share(packs: list[Pack]) -> Tensor:
            sums, lengths = sums_by_response(self.model, packs)
            losses = self.losses([it for [it] in packs], sums[:, 0], lengths[:, 0], kl, "training")
            return losses.sum() / len(step.packs)

        yield Update([Term("loss", step.packs, share, is_packed=False)], {"kl_estimate": kl})

    def kl(self, examples: list[Example], part: str) -> float:
        """Over the whole step, so that no split changes it."""
        sums = self.micro_batches.each(self.model, examples, lambda packs: sums_by_response(self.model, packs)[0])
        return max(0.0, float((sums - self.reference.of(examples, part)).mean()))

    def losses(self, examples: list[Example], sums: Tensor, lengths: Tensor, kl: float, part: str) -> Tensor:
        labels = to_device(np.array([example.label for example in examples]), sums.device)
        ratios = sums - to_device(self.reference.of(examples, part)[:, 0], sums.device)
        weights = torch.where(labels, self.label_weights[True], self.label_weights[False])
        supervised = torch.where(labels, -sums / lengths, 0)
        return weights * label_losses(ratios, labels, kl, self.settings.pref_beta) + self.settings.pref_ftx * supervised

    def scores(self, held_out: EvalSet) -> Scores:
        examples = self.held_out_examples(held_out)
        found = self.micro_batches.each(
            self.model, examples, lambda packs: torch.cat(sums_by_response(self.model, packs), 1)
        )
        sums, lengths = found.T
        signs = np.array([1 if example.label else -1 for example in examples])
        # The first examples alone are a held-out set too, so the estimate has pairs that were met before step 1.
        kl = self.kl(mismatched(examples, self.model.context)[1:] or examples, "held out")
        losses = self.losses(examples, torch.from_numpy(sums), torch.from_numpy(lengths), kl, "held out")
        scores = {
            "eval_loss": Score(sums=(-sums).tolist(), counts=lengths.astype(int).tolist()),
            "eval_accuracy": accuracy(signs * (sums - self.reference.of(examples, "held out")[:, 0] - kl)),
            "eval_stage_loss": Score.of_each(losses.tolist()),
            "_length_gap": Score.of_each(signs * (lengths - np.mean(lengths))),
        }
        if (good := signs > 0).any():
            scores["_preferred_loss"] = Score(sums=(-sums[good]).tolist(), counts=lengths[good].astype(int).tolist())
        return scores

    def check(self, batches: Batches) -> None:
        if all(labels_in(batches)) or not any(labels_in(batches)):
            raise UserError(
                "Every label in the data is the same, and KTO needs good and bad responses. Add the others."
            )
        if batches.sequences_per_step < 2:
            raise UserError("KTO estimates its KL from pairs of examples in a step. Raise --batch-size to 2 or more.")

    def look_ahead(self, ahead: Ahead) -> None:
        self.weigh_labels(ahead.batches)

        def with_mismatched(examples: list[Example]) -> list[Example]:
            return examples + mismatched(examples, self.model.context)

        held_out = with_mismatched(self.held_out_examples(ahead.held_out))
        self.reference.learn(ahead, held_out, lambda step: with_mismatched([example for [example] in step.packs]))

    def weigh_labels(self, batches: Batches) -> None:
        """The rarer label weighs more, so that both pull equally."""
        counts = Counter(labels_in(batches))
        if max(counts.values()) > BALANCED * min(counts.values()):
            self.label_weights = {label: counts.total() / 2 / count for label, count in counts.items()}
            tell(
                "{share:.0%} of the labels are good, so the rarer kind weighs more.",
                share=counts[True] / counts.total(),
            )

    def work_ahead(self, batching: Batching, steps: int) -> Work:
        return Work(steps=steps / 2)

    def use_stand_ins(self, batching: Batching) -> None:
        self.reference.is_stand_in = True


OBJECTIVE = Kto
