"""The model with its optimizer: one update, and the state that the next one depends on."""

import math
import random
import time
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from openllm.data.stream import Step
from openllm.data.windows import Window
from openllm.messages import UserError, tell, warn
from openllm.models.interface import LanguageModel
from openllm.models.methods.choice import trained_weights
from openllm.settings.asked import Settings
from openllm.system import cluster
from openllm.system.device import autocast, choose_dtype, is_out_of_memory
from openllm.training.optimizers import make_optimizer

FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_SCALE = 2.0**14, 500
PLAIN_NUMBER = "number:"  # marks optimizer state that is not a tensor


class Learner:
    def __init__(self, model: LanguageModel, settings: Settings, device: torch.device, pass_size: int) -> None:
        self.model, self.settings, self.device, self.pass_size = model, settings, device, pass_size
        self.dtype = choose_dtype(settings.precision, device)
        self.sharded = settings.parallel == "fsdp" and cluster.size() > 1
        self.forward: Any = model
        if self.sharded:
            cluster.shard(model, model.layers(), device)
        elif cluster.size() > 1:
            self.forward = cluster.replicate(model, model.may_skip_weights)
        elif device.type == "cpu":
            model.accumulate_in_place()
        self.weights = trained_weights(model)
        self.restart()

    def restart(self) -> None:
        self.optimizer = make_optimizer(self.weights, self.settings)
        self.steps_done = self.bad_steps = 0
        self.loss_scale = FIRST_LOSS_SCALE if self.dtype == torch.float16 else 1.0

    def step(self, step: Step, learning_rate: float) -> dict[str, Any]:
        """One update. Returns its line for metrics.jsonl, in which a skipped step has no loss."""
        started = time.perf_counter()
        while True:
            loss = self._gradients_that_fit(step)
            norm = self._update(learning_rate, loss)
            self.optimizer.zero_grad()
            loss_value, norm_value = torch.stack([loss, norm]).tolist()  # the one place where the host waits
            if math.isfinite(norm_value) or not math.isfinite(loss_value) or self.loss_scale <= 1:
                break
            self.loss_scale /= 2
            tell(
                "Step {steps_done} overflowed fp16, so it is redone at a loss scale of {loss_scale:g}.",
                steps_done=self.steps_done + 1,
                loss_scale=self.loss_scale,
            )
        is_good = math.isfinite(loss_value + norm_value)
        self.steps_done += 1
        self.bad_steps = 0 if is_good else self.bad_steps + 1
        if is_good and self.dtype == torch.float16 and self.steps_done % STEPS_TO_DOUBLE_SCALE == 0:
            self.loss_scale *= 2
        return {
            "step": self.steps_done,
            "loss": loss_value if is_good else None,
            "learning_rate": learning_rate,
            "grad_norm": norm_value if is_good else None,
            "tokens": step.tokens,
            "seconds": time.perf_counter() - started,
        }

    def _gradients(self, step: Step) -> Tensor:
        """The loss is divided by the whole step's tokens, so the update does not depend on how the step is split."""
        self.model.train()
        torch.manual_seed(random.Random(repr((self.settings.seed, self.steps_done, cluster.rank()))).getrandbits(63))
        boost = self.loss_scale * cluster.size()  # the processes' gradients are averaged, and we want their sum
        passes = cluster.my_share(step.sequences, self.pass_size)
        total = torch.zeros((), device=self.device)
        for number, sequences in enumerate(passes, 1):
            waits = number < len(passes) and hasattr(self.forward, "no_sync")
            with self.forward.no_sync() if waits else nullcontext():
                with autocast(self.device, self.dtype):
                    loss = self.forward(sequences or [[self._filler()]], boost / step.tokens if sequences else 0.0)
                loss.backward()
            total += loss.detach()
        return cluster.total(total) / boost

    def _filler(self) -> Window:
        token = np.array([self.model.tokenizer.eos])
        return Window(token, token, token)

    def _gradients_that_fit(self, step: Step) -> Tensor:
        while True:
            try:
                return self._gradients(step)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.pass_size == 1 or cluster.size() > 1:  # the other processes are in mid-step
                raise UserError(
                    "The device ran out of memory. Lower --batch-size or --seq-len, or use --gradient-checkpointing, "
                    "--optimizer adafactor or --method lora."
                )
            self.optimizer.zero_grad()
            self.pass_size //= 2
            warn(
                "Memory ran out, so each pass now has {pass_size} sequences. The update is the same.",
                pass_size=self.pass_size,
            )

    def _update(self, learning_rate: float, loss: Tensor) -> Tensor:
        """Clip and step, unless the gradient is not finite. Returns its norm."""
        grads = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm: Any = torch.nn.utils.get_total_norm(grads)
        norm = (norm.full_tensor() if self.sharded else norm).float() / self.loss_scale
        divisor = self.loss_scale * ((norm + 1e-6) / (self.settings.clip or math.inf)).clamp(min=1)
        is_bad = ~(norm + loss).isfinite()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_scale"]
        if self.optimizer.defaults.get("fused") and not self.sharded and self.device.type != "mps":
            # The fused kernel divides and skips by itself, which saves a pass over the gradients and a wait.
            vars(self.optimizer).update(grad_scale=divisor, found_inf=is_bad.float())
            self.optimizer.step()
        elif not is_bad:
            torch._foreach_div_(grads, divisor.item())
            self.optimizer.step()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "loss_scale": self.loss_scale, "pass_size": self.pass_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done, self.loss_scale = state["steps_done"], state["loss_scale"]
        self.pass_size = min(self.pass_size, state["pass_size"])

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The trained weights and the optimizer's state, whole and by name, so that any engine can load them."""
        weights: dict[str, Any] = self.weights
        states = {name: self.optimizer.state.get(weight, {}) for name, weight in weights.items()}
        if self.sharded:
            found = cluster.gather_state(self.model, self.optimizer)
            weights, states = (
                {name: it[key] for name in self.weights if (key := f"network.{name}") in it} for it in found
            )
        flat = {}
        for name, state in states.items():
            for key, value in state.items():
                is_tensor = isinstance(value, Tensor)
                flat[f"{name}/{'' if is_tensor else PLAIN_NUMBER}{key}"] = value if is_tensor else torch.tensor(value)
        return weights, flat

    @torch.no_grad()
    def load_tensors(self, weights: Iterable[tuple[str, Tensor]], optimizer: Iterable[tuple[str, Tensor]] = ()) -> None:
        missing = set(self.weights)
        for name, tensor in weights:
            if name in missing and tensor.shape == self.weights[name].shape:
                self.weights[name].copy_(cluster.laid_out_like(tensor, self.weights[name]))
                missing.remove(name)
        if missing:
            raise UserError(
                "The checkpoint does not fit the base ({missing}). Give the base that the run began with.",
                missing=min(missing),
            )
        for path, tensor in optimizer:
            name, _, key = path.rpartition("/")
            value = tensor.item() if key.startswith(PLAIN_NUMBER) else cluster.laid_out_like(tensor, self.weights[name])
            self.optimizer.state[self.weights[name]][key.removeprefix(PLAIN_NUMBER)] = value
