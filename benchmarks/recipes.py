"""The recipes that we compare with, written on `transformers` alone so that none of our code helps or hinders them."""

import itertools
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

SEQUENCES_PER_STEP = 16
IGNORED = -100
Document = list[int]


def encode(folder: str, texts: list[str]) -> list[Document]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return [[tokenizer.bos_token_id, *ids, tokenizer.eos_token_id] for ids in rows]


def load(folder: str, dropout: float = 0.0, attention: str = "sdpa") -> Any:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    options = {"dtype": torch.float32, "attn_implementation": attention, "use_cache": False}
    has_dropouts = transformers.AutoConfig.from_pretrained(folder).model_type == "gpt2"
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options, **(dropouts if has_dropouts else {}))


@torch.no_grad()
def loss_on(model: Any, documents: list[Document]) -> float:
    """Nats per predicted token, with each document scored alone."""
    was_training, context = model.training, model.config.max_position_embeddings
    model.eval()
    total = 0.0
    for document in documents:
        for start in range(0, len(document) - 1, context):
            window = torch.tensor(document[start : start + context + 1])
            logits = model(window[None, :-1]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    model.train(was_training)
    return total / sum(len(document) - 1 for document in documents)


def shuffled_forever(documents: list[Document]) -> Iterator[Document]:
    shuffler = random.Random(0)
    while True:
        yield from shuffler.sample(documents, len(documents))


class Baseline:
    """OpenLLM's existing Space: each passage padded, 16 to a step, dropout 0.1, full attention and logits."""

    def __init__(self, folder: str, documents: list[Document], steps: int, device: str = "cpu") -> None:
        torch.manual_seed(0)
        self.model = load(folder, dropout=0.1, attention="eager").to(device).train()
        self.length = min(512, self.model.config.max_position_embeddings)
        self.documents = shuffled_forever(documents)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.01)
        self.schedule = transformers.get_cosine_schedule_with_warmup(self.optimizer, min(50, steps // 10), steps)

    def step(self) -> int:
        """Returns the number of real tokens predicted."""
        tokens = 0
        for _ in range(4):
            rows = [document[: self.length] for document in itertools.islice(self.documents, SEQUENCES_PER_STEP // 4)]
            labels = torch.tensor([row + [IGNORED] * (self.length - len(row)) for row in rows]).to(self.model.device)
            (self.model(labels.clamp(min=0), labels=labels).loss / 4).backward()
            tokens += sum(len(row) - 1 for row in rows)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        return tokens


class Packed(torch.utils.data.IterableDataset):
    """Full sequences whose positions restart at each document, which is how `transformers` isolates them."""

    def __init__(self, documents: list[Document], length: int) -> None:
        self.documents, self.length = documents, length

    def __iter__(self) -> Iterator[dict[str, list[int]]]:
        tokens = (
            (token, at == 0) for document in shuffled_forever(self.documents) for at, token in enumerate(document)
        )
        while True:
            row: dict[str, list[int]] = {"input_ids": [], "position_ids": [], "labels": []}
            for token, first in itertools.islice(tokens, self.length):
                position = 0 if first or not row["labels"] else row["position_ids"][-1] + 1
                row["input_ids"].append(token)
                row["position_ids"].append(position)
                row["labels"].append(token if position else IGNORED)
            yield row


def trainer(model: Any, documents: list[Document], callback: Any, **overrides: Any) -> Any:
    """`Trainer` with packing, at our plain defaults."""
    arguments = {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": 1000,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "learning_rate": 3e-4,
        "warmup_steps": 50,
        "lr_scheduler_type": "cosine",
        "adam_beta2": 0.95,
        "weight_decay": 0.01,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": torch.cuda.is_available(),
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**arguments | overrides),
        train_dataset=Packed(documents, min(512, model.config.max_position_embeddings)),
        callbacks=[callback],
    )
