"""Putting a run's exported model on the Hub."""

from openllm.hub import repos
from openllm.hub.client import files_under, url_of
from openllm.hub.download import peek
from openllm.hub.model_files import LINEAGE, LINEAGE_FILE
from openllm.messages import Message, UserError, warn
from openllm.results.card import write_card
from openllm.results.result import Result
from openllm.results.verdict import RECITES
from openllm.runs import branch, checkpoint, destination, lifecycle
from openllm.runs.folder import Run
from openllm.settings import Settings


def upload_model(run: Run, result: Result, settings: Settings, goes_public: bool = False) -> str:
    """The model and its card in one commit, so that the repo never holds half of one. Returns its address."""
    assert settings.push_to
    if result.recites and (goes_public or not repos.is_private(settings.push_to)):
        warn("{recites} {repo_id} is public.", recites=RECITES, repo_id=settings.push_to)
    write_card(run.model, result, settings)
    title = f"Publish the weights of step {result.step}"
    branch.commit_as(run.record().run_id, settings.push_to, files_under(run.model), title, only=True)
    return url_of(settings.push_to)


def own_destination(run: Run, result: Result) -> tuple[str, str]:
    """Where the run goes unless it is told otherwise, as a repo or auto; and the name that auto would like."""
    settings, record, is_complete = run.settings(), run.record(), result.has_every_step(run)
    wanted = (settings.push_to if record.resolved else None) or "auto"
    # A name that the run chose for itself counts steps, and must count those that the model has.
    if record.repo_name != "given" and not (is_complete and record.repo_name == "automatic"):
        wanted = "auto"
    steps = result.base_steps + (settings.steps if is_complete else result.step)
    return wanted, destination.automatic_name(result.family, steps, settings)


def publish(run: Run, push_to: str | None, public: bool | None, overwrite: bool) -> None:
    """Upload a run that has ended. It moves to that repo, with its checkpoint. `public` is by default the run's own."""
    lifecycle.check(run, "publish", lifecycle.status(run))
    with run.locked():
        settings, record, result = run.settings(), run.record(), Result.of(run)
        assert result
        if name := result.damaged_file(run):
            raise UserError(
                "The model's {name} is missing or damaged, so nothing is uploaded. Resume the run, which writes the "
                "model again from a checkpoint.",
                name=name,
            )
        is_complete, earlier_repo = result.has_every_step(run), settings.push_to if record.resolved else None
        own_repo, automatic_name = own_destination(run, result)
        wanted = push_to or own_repo
        repo_id = destination.choose(wanted, automatic_name, record.run_id, overwrite)
        repos.create(repo_id, settings.public if public is None else public)
        if not overwrite:
            check_not_behind(run, result, repo_id)
        if wanted != earlier_repo:
            record.repo_name = "given" if wanted != "auto" else "automatic" if is_complete else "automatic for a stop"
            settings = settings.but(push_to=wanted).deriving(push_to=repo_id)
        if repo_id != earlier_repo or overwrite:
            branch.claim(repo_id, settings, record.model_copy(update={"state": "stopped"}))
        url = upload_model(run, result, settings, bool(public))
        record.state = "completed" if is_complete else "stopped"
        lifecycle.move(run, settings, record, earlier_repo)
        upload_last_checkpoint(run, repo_id)
        message = Message("The model of step {step:,} is on the Hub: {url}", step=result.step, url=url)
        figures = result.figures() | {"repo_id": repo_id, "published": True}
        lifecycle.end(run, record.state, record.state.capitalize(), message, **figures)
        if public:
            repos.make_public(repo_id)


def check_not_behind(run: Run, result: Result, repo_id: str) -> None:
    if (marker := branch.read_marker(repo_id)) is None or marker.run_id != run.record().run_id:
        return
    step, lineage = branch.uploaded_step(repo_id), peek(repo_id, "main", LINEAGE_FILE, LINEAGE) or {}
    has_later_model = lineage.get("steps", 0) > result.base_steps + (result.last_step or step)
    if 0 < checkpoint.last_step(run) < step or (has_later_model and marker.state == "completed"):
        raise UserError(
            "This run has gone on elsewhere, to step {step:,} in {repo_id}. Resume it here, or pass --overwrite.",
            step=step,
            repo_id=repo_id,
        )


def upload_last_checkpoint(run: Run, repo_id: str) -> None:
    """Unless it is damaged, for then the Hub's copy may be the only good one."""
    for folder in checkpoint.folders(run)[-1:]:
        try:
            if name := checkpoint.damaged_file(folder):
                raise UserError("Its {name} is missing or damaged.", name=name)
            branch.upload_checkpoint(repo_id, run, folder)
        except UserError as error:
            warn("The model is published, but not its checkpoint. {error}", error=error)
