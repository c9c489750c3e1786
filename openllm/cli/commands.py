"""What each command does. Its docstring is its help, and it imports only what it needs, since torch takes seconds."""

import json
import sys
from typing import TYPE_CHECKING, Any

from openllm.messages import UsageError, UserError, warn
from openllm.results.convert import export_model
from openllm.runs import lifecycle, reply
from openllm.runs.folder import Run
from openllm.settings import DEMO, Settings, make_settings
from openllm.settings.resolved import DEFAULT_SEQ_LEN
from openllm.settings.stored import read_settings_file

if TYPE_CHECKING:
    from openllm.models.interface import LanguageModel

Options = dict[str, Any]


def show(value: Any) -> None:
    reply.write(result=value)
    print(json.dumps(value, indent=2, ensure_ascii=False))


def show_run(run: Run | None) -> None:
    if run:
        show(lifecycle.status(run) | {"output": str(run.path)})


def settings_from(options: Options) -> Settings:
    stored = read_settings_file(options["config"]) if options.get("config") else {}
    return make_settings(stored, {name: value for name, value in options.items() if name in Settings.model_fields})


def load_model(options: Options) -> tuple["LanguageModel", Settings]:
    adapted = {"method": "lora"} if options.keys() & {"adapter", "quantize"} else {}
    settings = settings_from(options | adapted)
    from openllm.data.corpus import with_row_formats
    from openllm.models.load import check_chat_template, load_base
    from openllm.models.methods.choice import apply_method
    from openllm.system.device import choose_device
    from openllm.training.demo import make_base_if_named

    device = choose_device(settings.device)
    make_base_if_named(settings)
    model = load_base(settings, device)
    check_chat_template(model.tokenizer, settings)
    if settings.adapter:
        apply_method(model, settings)
    return model.place(device), with_row_formats(settings)


def train(options: Options) -> None:
    """Run a job in the foreground."""
    from openllm.training.start import start

    show_run(start(settings_from(options)))


def demo(options: Options) -> None:
    """Make a tiny base and continue it on other text, with no network or account."""
    train(DEMO | options)


def plan(options: Options) -> None:
    """Time a few real steps, and print what the run would cost."""
    settings = settings_from(options)
    from openllm.training.plan import plan
    from openllm.training.start import is_main

    estimate = plan(settings)
    if is_main():
        show(estimate)


def resume(options: Options) -> None:
    """Go on from a run folder, or from the Hub alone."""
    from openllm.training.resume import resume

    if options.get("push_to") == "none":
        options |= {"push_to": None, "backup_data": False}
    show_run(resume(options.pop("run"), options.pop("output", None), options))


def stop(options: Options) -> None:
    """End a run, after its current step if it is in progress, with a checkpoint and a model."""
    lifecycle.stop(run := Run.existing(options["run"]))
    show_run(run)


def delete(options: Options) -> None:
    """Remove a run's folder. What it has on the Hub stays, and will not be resumed unasked."""
    lifecycle.delete(run := Run.existing(options["run"]))
    show({"deleted": str(run.path)})


def publish(options: Options) -> None:
    """Upload a finished or stopped run."""
    from openllm.results.publish import publish

    run = Run.existing(options["run"])
    publish(run, options["push_to"], options.get("public"), options.get("overwrite", False))
    show_run(run)


def evaluate(options: Options) -> None:
    """Print a model's loss on some text."""
    model, settings = load_model(options)
    from openllm.results.evaluate import evaluate

    show(evaluate(model, settings, options["predictions"], options["max_new_tokens"]))


def generate(options: Options) -> None:
    """Print a prompt's continuation, as it comes."""
    model, settings = load_model(options)
    from openllm.models.generate import Sampling, continuation

    sampling = Sampling(
        options["max_new_tokens"], options["temperature"], options["top_k"], options["top_p"], settings.seed
    )
    for piece in continuation(model, model.encoder(settings).prompt_ids(options["prompt"]), sampling):
        print(piece, end="", flush=True)
    print()


def inspect(options: Options) -> None:
    """Print a report on some data, or every document in it."""
    from openllm.data.corpus import with_row_formats
    from openllm.data.reading.columns import Reading
    from openllm.data.report import dump, inspection, skipped_notice
    from openllm.data.sources import open_source

    if options["with_paths"] and not options["dump"]:
        raise UsageError("--with-paths applies to --dump. Add that, or leave it out.")
    settings, encoder = with_row_formats(settings_from(options)), None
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

    merge(settings_from(options), options["adapters"], options["folder"])
    show({"output": str(options["folder"].resolve())})


def export(options: Options) -> None:
    """Write a model as a GGUF file for llama.cpp and Ollama, or as a transformers folder in another type."""
    show(export_model(options["model"], options["format"], options["output"], options["dtype"]))


def doctor(options: Options) -> None:
    """Check this machine with tiny real runs, offline, in about a minute."""
    from openllm.training.doctor import doctor

    show(found := doctor(settings_from(options).device))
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
