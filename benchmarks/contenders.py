"""One trainer in a process of its own, taking a step whenever `throughput` gives it a turn."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import corpora
from openllm.data.stream import Step
from openllm.data.windows import Example, Window
from openllm.models.kernels.matmul import matmul
from openllm.models.load import load_base
from openllm.objectives.next_token import NextToken
from openllm.runs.folder import Record
from openllm.settings import Settings
from openllm.system import device as devices
from openllm.training.assembly import set_up_for_training
from openllm.training.learner import Learner
from openllm.training.prepare import prepare
from openllm.training.resources import fitting_passes

LENGTH, VOCABULARY = 512, 32_000
PEERS_FOLDER = Path(__file__).parents[1] / ".peers"
Stepper = Callable[[], float]  # takes a step, and returns its tokens


class Turns:
    def __init__(self, base: str, text: str, batch: int, compiled: bool) -> None:
        self.base, self.text, self.batch, self.compiled = base, text, batch, compiled
        self.device = devices.choose_device("auto")  # every contender gets our threads and allocator settings
        self.dtype = devices.choose_dtype("auto", self.device)
        self.ids = np.random.default_rng(0).integers(4, VOCABULARY, (batch, LENGTH + 1))

    def wait(self) -> None:
        if not sys.stdin.readline():
            sys.exit()
        self.started = time.perf_counter()

    def report(self, tokens: float) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        speed = tokens / (time.perf_counter() - self.started)
        print(json.dumps({"speed": speed, "memory": devices.peak_memory_bytes(self.device)}), flush=True)

    def take(self, step: Stepper) -> None:
        while True:
            self.wait()
            self.report(step())

    def plain_loop(self, model: torch.nn.Module, loss_of: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
        model, ids = model.to(self.device).train(), torch.tensor(self.ids, device=self.device)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-4, betas=(0.9, 0.95), fused=True)
        forward = torch.compile(loss_of) if self.compiled else loss_of

        def step() -> float:
            with devices.autocast(self.device, self.dtype):
                loss = forward(model, ids)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return self.batch * LENGTH

        self.take(step)


def ours(turns: Turns, precision: str = "auto") -> None:
    settings = Settings(base=turns.base, precision=precision, seq_len=LENGTH, batch_size=turns.batch)
    model = load_base(settings).to(turns.device)
    if turns.compiled:
        model.compile_layers()
    set_up_for_training(model, settings, turns.device, LENGTH)
    learner = Learner(NextToken(model, settings, fitting_passes(model, settings, LENGTH)), settings)
    batch = Step([[Example((Window(row[:-1], row[1:]),))] for row in turns.ids], turns.batch * LENGTH, 0)
    turns.take(lambda: learner.step(batch, 3e-4)["tokens"])


def transformers_loop(turns: Turns) -> None:
    from benchmarks import recipes

    turns.plain_loop(recipes.load(turns.base), lambda model, ids: model(ids[:, :-1], labels=ids[:, :-1]).loss)


def transformers_trainer(turns: Turns) -> None:
    import transformers

    from benchmarks import recipes

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.wait()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.report(turns.batch * LENGTH)

    options = {"per_device_train_batch_size": turns.batch, "gradient_accumulation_steps": 1}
    options |= {"bf16": turns.dtype == torch.bfloat16, "fp16": turns.dtype == torch.float16}
    documents = turns.ids[:, :LENGTH].tolist()
    recipes.trainer(recipes.load(turns.base), documents, TakeTurns(), torch_compile=turns.compiled, **options).train()


def litgpt(turns: Turns) -> None:
    sys.path.append(str(PEERS_FOLDER))
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    shape = json.loads(Path(turns.base, "config.json").read_text())
    # The nearest that it has to GPT-2: rotary positions, on a quarter of each head, in place of learned ones.
    config = Config(
        **{name: shape[name] for name in ("n_layer", "n_head", "n_embd")},
        block_size=LENGTH,
        padded_vocab_size=VOCABULARY,
        parallel_residual=False,
    )
    model = GPT(config)
    model.lm_head.weight = model.transformer.wte.weight
    model.apply(model._init_weights)
    turns.plain_loop(model, lambda model, ids: chunked_cross_entropy(model(ids[:, :-1]), ids[:, 1:], chunk_size=0))


def ours_on_text(turns: Turns) -> None:
    prepared = prepare(Settings(base=turns.base, data=[turns.text], split_on="paragraph", accumulation=1), Record())
    turns.take(lambda: prepared.learner.step(prepared.batches.next_step(), 3e-4)["tokens"])


def baseline_on_text(turns: Turns) -> None:
    from benchmarks import recipes

    documents = recipes.encode(turns.base, corpora.paragraphs(Path(turns.text).read_text()))
    turns.take(recipes.Baseline(turns.base, documents, 1000, str(turns.device)).step)


def matmul_rate(turns: Turns, product: Callable[..., torch.Tensor]) -> None:
    side, repeats = (8192, 50) if turns.device.type == "cuda" else (2048, 8)
    left, right = torch.randn(2, side, side, device=turns.device, dtype=turns.dtype)

    def step() -> float:
        for _ in range(repeats):
            product(left, right.T)
        return repeats * 2 * side**3

    turns.take(step)


CONTENDERS: dict[str, Callable[[Turns], None]] = {
    "ours": ours,
    "transformers loop": transformers_loop,
    "transformers Trainer": transformers_trainer,
    "LitGPT": litgpt,
    "ours, fastest precision": lambda turns: ours(turns, "fastest"),
    "ours on text": ours_on_text,
    "baseline on text": baseline_on_text,
    "torch.matmul": lambda turns: matmul_rate(turns, torch.matmul),
    "our matmul": lambda turns: matmul_rate(turns, matmul),
}

if __name__ == "__main__":
    name, *options = json.loads(sys.argv[1])
    CONTENDERS[name](Turns(*options))
