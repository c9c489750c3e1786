"""What a Space costs, who can open it, and what a sign-in may do."""

import pytest
from huggingface_hub import SpaceHardware

from openllm.hub import repos
from openllm.messages.errors import UserError
from openllm.runs import destination
from openllm.runs.folder import Record, Run
from openllm.settings import Settings
from openllm.system import machine
from openllm.web import caretaker
from openllm.web.access import identify


@pytest.fixture
def signed_in(hub, sign_in_scopes, monkeypatch):
    """Alice's token, as the Space's sign-in gives it."""
    monkeypatch.setenv("SPACE_ID", "alice/trainer")
    hub.scopes["alice"] = sign_in_scopes
    return "oauth-alice"


@pytest.mark.parametrize("sdk", ["docker", "gradio"])
def test_a_free_account_is_told_the_rule_and_the_free_ways(cli, alice, sdk):
    alice.free_accounts.add("alice")
    message = cli.fails("deploy", "alice/trainer", "--sdk", sdk)
    assert "both need a paid plan" in message and "openllm-space serve" in message and "quota" not in message


def test_another_refusal_is_not_blamed_on_the_plan(cli, alice):
    message = cli.fails("deploy", "bob/trainer")
    assert "may not write" in message and "plan" not in message


def test_zerogpu_is_refused_before_anything_is_made(cli, alice):
    assert "cannot train" in cli.fails("deploy", "alice/trainer", "--hardware", "zero-a10g", code=2)
    assert "zero" not in cli.fails("deploy", "alice/trainer", "--hardware", "t5", code=2)
    assert ("space", "alice/trainer") not in alice.repos


def test_allowing_a_user_who_cannot_open_the_space_warns_and_the_advice_works(cli, alice):
    cli("deploy", "alice/trainer", "--allow", "bob")
    space = alice.repos["space", "alice/trainer"]
    assert "404" in cli.err and "--visibility protected" in cli.err and space.private and not space.protected
    for flags in (["--visibility", "protected"], []):
        cli("deploy", "alice/trainer", "--allow", "bob", *flags)
        assert "404" not in cli.err and space.protected


@pytest.mark.parametrize(
    ("accelerator", "cores", "dollars"),
    [
        ("none", 2, 0),
        ("none", 8, 0.03),
        ("t4-small", 4, 0.40),
        ("t4-medium", 8, 0.60),
        ("a10g-large", 12, 1.50),
        ("l4x4", 48, 3.80),
        ("zero-a10g", 8, 0),
        ("next-year", 8, None),
    ],
)
def test_prices(monkeypatch, accelerator, cores, dollars):
    for name, value in {"SPACE_ID": "alice/trainer", "ACCELERATOR": accelerator, "CPU_CORES": cores}.items():
        monkeypatch.setenv(name, str(value))
    assert machine.dollars_per_hour() == dollars and machine.on_paid_hardware() == (dollars != 0)


def test_the_prices_are_of_hardware_that_exists():
    assert set(machine.DOLLARS_PER_HOUR) <= {kind.value for kind in SpaceHardware}


def test_a_sign_in_shows_who_administers_an_organizations_space(hub, signed_in, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "lab/trainer")
    hub.orgs["lab"] = {"alice": "admin", "bob": "write"}
    assert identify(signed_in).is_owner and not identify("write-bob").is_owner


def test_a_sign_in_that_may_not_make_a_repo_public_says_where_to(signed_in, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", signed_in)
    repos.create("alice/model", public=False)
    with pytest.raises(UserError, match=r"still private.*/alice/model/settings"):
        repos.make_public("alice/model")


def test_a_space_that_may_not_pause_itself_says_so_before_and_after(hub, signed_in, base, monkeypatch):
    monkeypatch.setenv("ACCELERATOR", "t4-small")
    hub.add("space", "alice/trainer", base)
    before = caretaker.outlook(identify(signed_in), Settings())
    assert "unable to pause itself" in before and "sleeps" not in before
    (run := Run.new()).save(Settings(), Record())
    run.update_status(status="Completed", published=True)
    caretaker.pause_if_done(run, signed_in)
    assert "still billing" in run.stored_status()["warnings"][0]
    monkeypatch.setenv("HF_TOKEN", "write-alice")
    assert "pause" not in caretaker.outlook(identify(signed_in), Settings())


def test_a_sign_in_that_has_expired_is_not_called_a_missing_repo(hub, signed_in, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", signed_in)
    repos.create("alice/model", public=False)
    hub.revoked.add(signed_in)
    with pytest.raises(UserError, match=r"has expired.*sign in again"):
        destination.is_free("alice/model", "run")
