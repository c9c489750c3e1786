"""What each command does. Its docstring is its help, and it imports only what it needs, since torch takes seconds."""

import json
import sys
from typing import Any

from openllm import api
from openllm.messages import UsageError, UserError, warn
from openllm.messages.terminal import is_main_process
from openllm.runs import lifecycle, reply
from openllm.runs.folder import Run
from openllm.runs.listing import as_table, listed_runs
from openllm.settings import DEMO, Settings, make_settings
from openllm.settings.resolved import DEFAULT_SEQ_LEN

Options = dict[str, Any]


def show(value: Any) -> None:
    reply.write(result=value)
    print(json.dumps(value, indent=2, ensure_ascii=False))


def show_run(result: api.RunResult) -> None:
    if result.figures:
        show(result.figures | {"output": str(result.folder)})


def chosen(options: Options) -> Options:
    """The settings among a command's options. Outside `train`, --max-new-tokens is not PPO's."""
    return {
        name: value for name, value in options.items() if name in Settings.model_fields and name != "max_new_tokens"
    }


def train(options: Options) -> None:
    """Run a job in the foreground."""
    show_run(api.train(**options))


def demo(options: Options) -> None:
    """Make a tiny base and continue it on other text, with no network or account."""
    train(DEMO | options)


def plan(options: Options) -> None:
    """Time a few real steps, and print what the run would cost."""
    estimate = api.plan(**options)
    if is_main_process():
        show(estimate)


def resume(options: Options) -> None:
    """Go on from a run folder, or from the Hub alone."""
    show_run(api.resume(**options))


def sweep(options: Options) -> None:
    """Run each combination of a grid in turn, and compare them."""
    from openllm.training.sweep import sweep

    show(sweep(options["file"], options["output"]))


def runs(_: Options) -> None:
    """List the runs: as a table on a terminal, and else as JSON."""
    if sys.stdout.isatty():
        print(as_table(listed_runs()))
    else:
        show(listed_runs())


def compare(options: Options) -> None:
    """Score runs' models on the same text, and say which differences are real."""
    show(api.compare(**options))


def stop(options: Options) -> None:
    """End a run, after its current step if it is in progress, with a checkpoint and a model."""
    lifecycle.stop(run := Run.existing(options["run"]))
    show_run(api.result_of(run))


def delete(options: Options) -> None:
    """Remove a run's folder. What it has on the Hub stays, and will not be resumed unasked."""
    lifecycle.delete(run := Run.existing(options["run"]))
    show({"deleted": str(run.path)})


def publish(options: Options) -> None:
    """Upload a finished or stopped run."""
    show_run(api.publish(**options))


def evaluate(options: Options) -> None:
    """Print a model's loss on some text."""
    show(api.evaluate(**options))


def generate(options: Options) -> None:
    """Print a prompt's continuation, as it comes."""
    api.generate(**options, on_text=lambda piece: print(piece, end="", flush=True))
    print()


def chat(options: Options) -> None:
    """Hold a conversation, a line at a time. A model without a chat template continues each line."""
    settings = api.settings_for_use(chosen(options))
    from openllm.cli.chat import answer_requests, converse
    from openllm.models.generate import Sampling
    from openllm.training.use import load_for_use, load_latest

    model = (
        load_latest(Run.existing(settings.base), settings.device) if options["checkpoint"] else load_for_use(settings)
    )
    sampling = Sampling(
        options["max_new_tokens"], options["temperature"], options["top_k"], options["top_p"], settings.seed
    )
    if options["json_lines"]:
        answer_requests(model, settings, sampling)
    else:
        converse(model, settings, sampling, options["system"], options["image"])


def inspect(options: Options) -> None:
    """Print a report on some data, or every document in it."""
    from openllm.data.corpus import with_row_formats
    from openllm.data.reading.columns import Reading
    from openllm.data.report import dump, inspection, skipped_notice
    from openllm.data.sources import open_source

    if options["with_paths"] and not options["dump"]:
        raise UsageError("--with-paths applies to --dump. Add that, or leave it out.")
    # What PPO would score with is no concern of its data.
    unneeded = {"reward_model": "any"} if options.get("stage") == "ppo" else {}
    settings, encoder = with_row_formats(make_settings(chosen(options) | unneeded)), None
    source = open_source(settings.data, Reading(settings, settings.seq_len or DEFAULT_SEQ_LEN))
    if options["dump"]:
        sys.stdout.writelines(dump(source, options["with_paths"]))
        if +source.skipped:
            warn(skipped_notice(source))
        return
    if "base" in options:
        if settings.is_new:
            raise UserError("scratch has no tokenizer yet. Leave --base out, or name a trained model.")
        from openllm.models.load import load_encoder
        from openllm.training.demo import make_base_if_named

        make_base_if_named(settings)
        encoder = load_encoder(settings)
    show(inspection(source, settings, encoder))


def merge(options: Options) -> None:
    """Fold adapters into a plain model."""
    from openllm.results.export import merge

    merge(make_settings(chosen(options)), options["adapters"], options["folder"])
    show({"output": str(options["folder"].resolve())})


def export(options: Options) -> None:
    """Write a model as a GGUF file for llama.cpp and Ollama, or as a transformers folder in another type."""
    show(api.export(**options))


def doctor(options: Options) -> None:
    """Check this machine with tiny real runs, offline, in about a minute."""
    from openllm.training.doctor import doctor

    show(found := doctor(make_settings(chosen(options)).device))
    if not found["ok"]:
        raise UserError("Some checks failed. Try another --device or --precision, and put this output in a bug report.")


def serve(_: Options) -> None:
    """Serve the page."""
    from openllm.web.server import serve

    serve()


def deploy(options: Options) -> None:
    """Create or update the hosted Space, and print its address."""
    from openllm.hub.space import deploy

    variables = {}
    if options["allow"]:
        variables["OPENLLM_ALLOWED_USERS"] = ",".join(options["allow"])
    if options["pause"] is not None:
        variables["OPENLLM_AUTO_PAUSE"] = str(int(options["pause"]))
    choices = {name: options[name] for name in ("sdk", "hardware", "with_token", "overwrite", "visibility")}
    url = deploy(options["space"], variables=variables, **choices)
    show({"space": options["space"], "url": url})
