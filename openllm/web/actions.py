"""Everything that the page and the API can do. Each method checks the caller for itself."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from openllm.hub import repos
from openllm.hub.client import files_under
from openllm.messages import Message, UserError
from openllm.runs import branch, hosting, lifecycle, search
from openllm.runs.folder import ACTIVE, READY, Record, Run, runs_folder
from openllm.runs.launcher import Launcher
from openllm.settings import Settings
from openllm.settings.flags import PAIR_SETTINGS, READING_SETTINGS, as_flags
from openllm.web import caretaker
from openllm.web.access import Caller

BARE_FIGURES = (*READY, "tokens_per_second", "eta_seconds", "base_eval_loss", "eval_loss")
EVALUATED_TOKENS = 100_000


def take_in_uploads(run: Run, names: Sequence[str], uploads: Sequence[str]) -> list[str]:
    """The data's names once uploads are copied into the run; an earlier run's too, as that may be deleted."""
    kept = []
    for at, name in enumerate(names):
        path = Path(name)
        if name in uploads or (path.match("uploads/*/*") and path.is_relative_to(runs_folder()) and path.is_file()):
            (folder := run.uploads / str(at)).mkdir(parents=True)
            name = shutil.copy(name, str(folder))
        kept.append(name)
    return kept


class Actions:
    def __init__(self, hosted: bool) -> None:
        self.hosted = hosted
        self.launcher = Launcher(hosted, after_run=self._after_run)
        self.downloads = tempfile.TemporaryDirectory()

    def _after_run(self, run: Run, token: str | None) -> None:
        caretaker.keep_telling_hub(run, lambda: self.launcher.ask(["stop", str(run.path)], token))
        caretaker.pause_if_done(run, token)

    def runs(self, caller: Caller) -> list[Run]:
        return [run for run in Run.all() if caller.may_see(run)]

    def find(self, caller: Caller, name: str | None) -> Run:
        """A run by its name, which is looked up and never used as a path."""
        run = next((run for run in (self.launcher.current(), *Run.all()) if run and run.name == name), None)
        if run is None:
            raise UserError("Choose a run first.")
        caller.check_may_see(run)
        return run

    def progress(self, caller: Caller) -> tuple[Run | None, dict[str, Any]]:
        """The status, and the run too if the caller may see more than its figures."""
        if (run := self.launcher.current()) is None:
            return None, dict(READY)
        status = self.launcher.status(run)
        return (
            (run, status)
            if caller.may_see(run)
            else (None, {key: status[key] for key in BARE_FIGURES if key in status})
        )

    def admit(self, caller: Caller, settings: Settings, uploads: Sequence[str] = ()) -> None:
        """`uploads` are files that the web server received, and so may be read."""
        caller.check_may_start()
        if settings.trust_remote_code:
            raise UserError("The page never runs a repo's own code. Use --trust-remote-code on the command line.")
        if self.hosted:
            own = self.runs(caller)
            hosting.confine(settings, [run.model for run in own], [*(run.uploads for run in own), *map(Path, uploads)])

    def start(self, caller: Caller, settings: Settings, uploads: Sequence[str] = ()) -> Run:
        self.admit(caller, settings, uploads)
        if settings.push_to not in (None, "auto"):
            repos.check_name(str(settings.push_to))
        with self.launcher.idle():
            # A run's settings, sent again, make a new run.
            run = Run(settings.output) if settings.output and not Run(settings.output).exists() else Run.new()
            run.check_unused()
            settings = settings.but(data=take_in_uploads(run, settings.data, uploads))
            lifecycle.create(run, settings, Record(starter=caller.name, space=os.environ.get("SPACE_ID")))
            arguments = ["train", "--config", str(run.config_path), "--output", str(run.path)]
            self.launcher.launch(run, arguments, caller.token, settings)
        return run

    def stop(self, caller: Caller) -> str:
        run = self.launcher.current()
        if run is None or "stop" not in lifecycle.actions(run, status := self.launcher.status(run)):
            return Message("No run is in progress.")
        caller.check_may_see(run)
        if status["status"] not in ACTIVE:
            return self._ask(caller, ["stop", str(run.path)])["message"]
        run.stop_path.touch()
        return Message("Stopping after the current step, with a checkpoint and a model.")

    def check_is_starter(self, caller: Caller, run: Run) -> None:
        caller.check_may_start()
        if caller.name and (starter := run.record().starter) not in (None, caller.name):
            raise UserError("A run uses its starter's own token, so only {starter} may do that.", starter=starter)

    def resume(self, caller: Caller, name: str | None) -> None:
        run = self.find(caller, name)
        self.check_is_starter(caller, run)
        lifecycle.check(run, "resume", self.launcher.status(run))
        with self.launcher.idle():
            self.launcher.launch(run, ["resume", str(run.path)], caller.token, run.settings())

    def runs_on_hub(self, caller: Caller) -> dict[str, Record]:
        """The caller's unfinished runs that are not on this disk."""
        if not (caller.may_start and caller.token):
            return {}
        here = {run.record().run_id for run in Run.all()}
        found = search.runs_to_offer(caller.token)
        return {repo_id: marker for repo_id, marker in found.items() if marker.run_id not in here}

    def resume_from_hub(self, caller: Caller, repo_id: str) -> None:
        caller.check_may_start()
        repos.check_name(repo_id)
        if (marker := branch.read_marker(repo_id, caller.token)) is None:
            raise UserError("{repo_id} holds no run to resume. Check the name.", repo_id=repo_id)
        with self.launcher.idle():
            run = next((run for run in self.runs(caller) if run.record().run_id == marker.run_id), None) or Run.new()
            if not run.exists():
                record = Record(
                    run_id=marker.run_id, starter=caller.name, space=os.environ.get("SPACE_ID"), awaits_download=True
                )
                lifecycle.create(run, Settings(push_to=repo_id), record)
            self.launcher.launch(run, ["resume", str(run.path)], caller.token, run.settings())

    def publish(self, caller: Caller, name: str | None, repo_id: str | None, public: bool = False) -> str:
        run = self.find(caller, name)
        self.check_is_starter(caller, run)
        message = self._ask(
            caller, ["publish", str(run.path), *as_flags({"push_to": repo_id or None, "public": public})]
        )["message"]
        if not self.launcher.is_busy():
            caretaker.pause_if_done(run, caller.token)
        return message

    def delete(self, caller: Caller, name: str | None) -> None:
        run = self.find(caller, name)
        with self.launcher.mutex:
            lifecycle.check(run, "delete", self.launcher.status(run))
            self._ask(caller, ["delete", str(run.path)])

    def archive(self, caller: Caller, name: str | None) -> str:
        run = self.find(caller, name)
        lifecycle.check(run, "use", self.launcher.status(run))
        archive = Path(self.downloads.name) / f"{run.name}.zip"
        with zipfile.ZipFile(archive, "w") as file:  # not compressed: weights hardly shrink
            for inner, path in files_under(run.model).items():
                file.write(path, inner)
        return str(archive)

    def inspect(self, caller: Caller, settings: Settings, uploads: Sequence[str], with_base: bool) -> dict[str, Any]:
        self.admit(caller, settings, uploads)
        names = [
            *READING_SETTINGS,
            *PAIR_SETTINGS,
            "seq_len",
            *(["base", "tokenizer"] * (with_base and not settings.is_new)),
        ]
        return self._ask(caller, ["inspect", *as_flags(settings.model_dump(include=set(names)))])

    def plan(self, caller: Caller, settings: Settings, uploads: Sequence[str]) -> dict[str, Any]:
        self.admit(caller, settings, uploads)
        self._check_cores_are_free()
        return self.launcher.ask(["plan", *as_flags(settings.differences())], caller.token, settings)

    def evaluate(self, caller: Caller, settings: Settings, uploads: Sequence[str]) -> dict[str, Any]:
        self.admit(caller, settings, uploads)
        self._check_cores_are_free()
        values = settings.model_dump(include={"base", *READING_SETTINGS, *PAIR_SETTINGS})
        return self._ask(caller, ["evaluate", *as_flags(values | {"eval_tokens": EVALUATED_TOKENS})])

    def compare(self, caller: Caller, name: str | None, prompt: str, sampling: dict[str, Any]) -> Iterator[list[str]]:
        """The base's continuation and the new model's, as they grow."""
        run = self.find(caller, name)
        caller.check_may_start()
        self._check_cores_are_free()
        settings = run.settings()
        shared = sampling | {"prompt": prompt.replace("\0", ""), "chat_template": settings.chat_template}
        models = [{"base": settings.base, "tokenizer": settings.tokenizer}] * (not settings.is_new) + [
            {"base": str(run.model)}
        ]
        for outputs in self.launcher.stream(
            [["generate", *as_flags(model | shared)] for model in models], caller.token
        ):
            yield (
                [prompt + output for output in outputs]
                if not settings.is_new
                else ["(The run began from random weights.)", prompt + outputs[0]]
            )

    def _check_cores_are_free(self) -> None:
        if self.launcher.is_busy():
            raise UserError("A run is in progress, and this would slow it several times over. Try again when it ends.")

    def _ask(self, caller: Caller, arguments: list[str]) -> dict[str, Any]:
        return self.launcher.ask(arguments, caller.token)
