"""A private copy of a run's local data, so that the Hub alone is enough to resume it."""

from pathlib import Path

from huggingface_hub import HfApi

from openllm.hub import destination
from openllm.hub.client import call, commit, files_under, whoami
from openllm.hub.download import pin


def upload(paths: list[str], model_repo: str, run_id: str) -> str:
    """Returns the copy's name, pinned to its commit. The run's id keeps it apart from the user's other datasets."""
    repo_id = f"{whoami()['name']}/{model_repo.split('/')[1][:80].rstrip('-.')}-data-{run_id[:6]}"
    destination.create(repo_id, public=False, kind="dataset")
    if not call(f"look at {repo_id}", lambda: HfApi().dataset_info(repo_id)).private:
        call(
            f"make {repo_id} private", lambda: HfApi().update_repo_settings(repo_id, private=True, repo_type="dataset")
        )
    files: dict[str, Path | bytes] = {}
    for number, path in enumerate(map(Path, paths)):
        inside = files_under(path) if path.is_dir() else {"": path}
        visible = {name: file for name, file in inside.items() if "/." not in f"/{name}"}  # hidden files are not read
        files |= {f"{number}/{path.name}/{name}".rstrip("/"): file for name, file in visible.items()}
    return f"{repo_id}@{commit(repo_id, files, 'Keep the training text', kind='dataset', only=True)}"


def download(copy: str, paths: list[str], folder: Path) -> list[str]:
    """Returns where each of `paths` now lies."""
    repo_id, _, sha = copy.partition("@")
    snapshot = pin(repo_id, sha, "dataset")
    snapshot.download([name for name in snapshot.sizes if "/" in name], into=folder)
    return [str(folder / str(number) / Path(path).name) for number, path in enumerate(paths)]
