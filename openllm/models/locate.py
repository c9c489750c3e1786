"""From a model's name to a folder that holds the files we need, and no others."""

import fnmatch
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import cached_assets_path, metadata_load

import openllm
from openllm.config import SIZES, repo_of_size
from openllm.errors import UserError
from openllm.hub.client import HubError
from openllm.hub.download import MODEL_NAME, Snapshot, pin
from openllm.storage import read_json, read_versioned

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "README.md")
LINEAGE_FILE = "openllm.json"


@dataclass(frozen=True)
class ModelFiles:
    name: str  # an absolute path, or a Hub name with its commit
    files: dict[str, int]  # with their sizes
    folder: Path | None = None
    snapshot: Snapshot | None = None

    def fetch(self, *patterns: str) -> Path:
        """The folder, once it holds the files that match. Only a pattern with a slash looks into subfolders."""
        names = [
            name for name in self.files for it in patterns if fnmatch.fnmatch(name, it) and ("/" in name) == ("/" in it)
        ]
        return self.snapshot.download(names) if self.snapshot else Path(str(self.folder))

    def first(self, *names: str) -> Path | None:
        return next((self.fetch(name) / name for name in names if name in self.files), None)

    def json(self, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self.first(name)) else {}

    def lineage(self) -> dict[str, Any]:
        """What our own exports record of their descent."""
        return read_versioned(path) if (path := self.first(LINEAGE_FILE)) else {}

    def licence(self) -> dict[str, str]:
        try:
            front_matter = (metadata_load(path) if (path := self.first("README.md")) else None) or {}
        except (yaml.YAMLError, ValueError):
            front_matter = {"license": "unknown"}
        return {key: value for key, value in front_matter.items() if key in ("license", "license_name", "license_link")}

    @property
    def short_name(self) -> str:
        last = self.snapshot.repo_id.split("/")[1] if self.snapshot else Path(self.name).name
        return "-".join(re.findall(r"\w+(?:\.\w+)*", last, re.ASCII))[:40].strip("-.") or "model"


def demo_folder() -> Path:
    return cached_assets_path("openllm-space", "demo", openllm.__version__) / "base"


def locate(name: str, hub_only: bool = False) -> ModelFiles:
    folder = demo_folder() if name == "demo" else Path(os.path.abspath(Path(name).expanduser()))
    if os.path.isdir(folder) and name not in SIZES and not hub_only:
        if (folder / "run.json").exists() and not (folder := folder / "model").is_dir():
            raise UserError(f"The run in {name} has no model yet. Resume it, or choose another base.")
        paths = filter(Path.is_file, (*folder.glob("*"), *folder.glob("tokenizer/*")))
        files = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
        return ModelFiles("demo" if name == "demo" else str(folder), files, folder)
    hub_name = MODEL_NAME.fullmatch(repo_of_size(name) if name in SIZES else name)
    offer = f"To start from random weights instead, use --base scratch{f' --size {name}' * (name in SIZES)}."
    if not hub_name:
        raise UserError(f"There is no model folder {name}. Give a folder, OWNER/NAME, small, medium or large. {offer}")
    try:
        snapshot = pin(hub_name["repo"], hub_name["revision"])
    except HubError as error:
        raise UserError(f"{error} {offer}" if error.not_found else str(error)) from None
    return ModelFiles(f"{snapshot.repo_id}@{snapshot.sha}", snapshot.sizes, snapshot=snapshot)
