"""Putting a run's exported model on the Hub."""

from openllm.hub import repos
from openllm.hub.client import commit, files_under, url_of
from openllm.messages import Message, UserError, warn
from openllm.results.card import write_card
from openllm.results.result import Result
from openllm.runs import branch, destination
from openllm.runs.folder import Run
from openllm.settings.asked import Settings


def upload_model(run: Run, result: Result, settings: Settings) -> str:
    """The model and its card in one commit, so that the repo never holds half of one. Returns its address."""
    assert settings.push_to
    write_card(run.model, result, settings)
    commit(settings.push_to, files_under(run.model), f"Publish the weights of step {result.step}", only=True)
    return url_of(settings.push_to)


def publish(run: Run, push_to: str | None, public: bool, overwrite: bool) -> None:
    """Upload a run that has ended."""
    with run.locked():
        settings, record, result = run.settings(), run.record(), Result.of(run)
        if result is None:
            raise UserError(
                "The run in {path} has no model yet. Resume it, and let it finish or stop it.", path=run.path
            )
        name = destination.automatic_name(result.family, result.base_steps, settings)
        repo_id = destination.choose(push_to or settings.push_to or "auto", name, record.run_id, overwrite)
        repos.create(repo_id, public or settings.public)
        earlier_repo, settings = settings.push_to, settings.but(push_to=repo_id)
        message = Message(
            "The model of step {step:,} is on the Hub: {run}", step=result.step, run=upload_model(run, result, settings)
        )
        record.state = "completed" if result.is_final else "stopped"
        run.save(settings, record)
        run.update_status(status=record.state.capitalize(), message=message, repo_id=repo_id, published=True)
        if earlier_repo and earlier_repo != repo_id:
            branch.mark(earlier_repo, record.run_id, "completed")  # so that nothing resumes it there
        try:
            branch.write_marker(repo_id, settings, record, claim=earlier_repo != repo_id)
            for checkpoint in sorted(run.checkpoints.glob("step-*"))[-1:]:
                branch.upload_checkpoint(repo_id, run, checkpoint)
        except UserError as error:
            warn("The model is published, but not its checkpoint. {error}", error=error)
        if public:
            repos.make_public(repo_id)
