"""How to run a result in transformers, llama.cpp and Ollama, and which is tested: for the card and the page."""

import shlex
from typing import NamedTuple

from openllm.hub.download import MODEL_NAME
from openllm.messages import Message
from openllm.results.result import Result

GGUF_FILE, MODELFILE = "model.gguf", "Modelfile"
TESTED_BUILD = 9222  # of llama.cpp; the Makefile installs it


class Section(NamedTuple):
    title: str
    code: str  # ends with a line break
    language: str  # python or shell
    note: Message


def ways_to_run(result: Result, location: str) -> list[Section]:
    """`location` is a repo's name or a folder's path. The Ollama section goes on from the llama.cpp one."""
    tested = Message("Tested with transformers and peft on small models, not on this one.")
    in_python = Section("transformers", result.snippet(location), "python", tested)
    if result.is_reward_model:
        return [in_python]
    if result.gguf == "unsupported" or result.text_to_text:
        return [in_python, by_converter(location), in_ollama(None)]
    folder = "."
    if result.gguf != "included":
        commands = [["openllm-space", "export", location, "--format", "gguf", "--output", GGUF_FILE]]
    elif MODEL_NAME.fullmatch(location):
        folder = "my-model"
        commands = [["hf", "download", location, GGUF_FILE, MODELFILE, "--local-dir", folder]]
    else:
        commands, folder = [], location
    if result.has_chat_template:
        commands.append(["llama-cli", "-m", f"{folder}/{GGUF_FILE}"])
    else:
        commands.append(["llama-completion", "-m", f"{folder}/{GGUF_FILE}", "-p", "The", "-n", "30"])
    tested = Message(
        "Tested with llama.cpp b{build} on small OpenLLM, GPT-2, Llama, Mistral and Qwen models, not on this one.",
        build=TESTED_BUILD,
    )
    return [in_python, Section("llama.cpp", script(commands), "shell", tested), in_ollama(folder)]


def by_converter(location: str) -> Section:
    commands = [
        ["openllm-space", "export", location, "--format", "transformers", "--output", "plain"],
        ["python", "llama.cpp/convert_hf_to_gguf.py", "plain", "--outfile", GGUF_FILE],
    ]
    note = Message("Not tested. OpenLLM Space cannot write this model as GGUF; llama.cpp's own converter may take it.")
    return Section("llama.cpp", script(commands), "shell", note)


def in_ollama(folder: str | None) -> Section:
    """Without a folder, there is no Modelfile of ours."""
    first = "" if folder else f"echo 'FROM ./{GGUF_FILE}' > {MODELFILE}\n"
    commands = [["ollama", "create", "my-model", "-f", f"{folder or '.'}/{MODELFILE}"], ["ollama", "run", "my-model"]]
    note = Message("Not tested: we have not run Ollama. It takes the GGUF file from the steps for llama.cpp.")
    return Section("Ollama", first + script(commands), "shell", note)


def script(commands: list[list[str]]) -> str:
    return "".join(f"{shlex.join(command)}\n" for command in commands)
