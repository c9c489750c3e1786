"""A stored format has a version of its own, and a migration from each earlier one."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from openllm.messages import UserError
from openllm.system.storage import json_bytes, read_json, write_json

Content = dict[str, Any]


class Format:
    def __init__(self, *migrations: Callable[[Content], Content]) -> None:
        """The first migration turns version 1 into 2, and so on."""
        self.migrations, self.version = migrations, len(migrations) + 1

    def upgraded(self, stored: Mapping[str, Any], name: object) -> Content:
        content = dict(stored)
        version = content.pop("format_version", self.version)
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise UserError(
                "{name} has format version {version}, and this release reads up to {known}. "
                "Upgrade openllm-space to open it.",
                name=name,
                version=version,
                known=self.version,
            )
        for migrate in self.migrations[version - 1 :]:
            content = migrate(content)
        return content

    def stamped(self, content: Mapping[str, Any] | BaseModel) -> Content:
        values = content.model_dump(mode="json") if isinstance(content, BaseModel) else content
        return {"format_version": self.version, **values}

    def read(self, path: Path) -> Content:
        return self.upgraded(read_json(path), path)

    def write(self, path: Path, content: Mapping[str, Any] | BaseModel) -> None:
        write_json(path, self.stamped(content))

    def as_bytes(self, content: Mapping[str, Any] | BaseModel) -> bytes:
        return json_bytes(self.stamped(content))
