"""A conversation is the tokens that `apply_chat_template` gives for its row, with the assistant's alone scored."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers

from openllm.data.batching.conversations import without_thinking
from openllm.data.batching.encoder import Encoder
from openllm.data.batching.packing import IGNORED
from openllm.data.schemas.reading import Reading
from openllm.data.sources.source import open_source
from openllm.hub.model_files import locate
from openllm.settings import Settings
from openllm.tokenizers.auto import AutoTokenizer
from tests.support import fixtures
from tests.support.commands import read

# The marks around what the assistant says give transformers' own answer to which tokens are scored.
SAID = "{{ m.content }}{% for call in m.tool_calls or [] %}[call {{ call.function|tojson }}]{% endfor %}"
TOOLS = "{% if tools %}Tools: {{ tools|tojson }}\n{% endif %}"


def template(start, header, end, after="", assistant="assistant"):
    return (
        f"{start}{TOOLS}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{header.replace('ROLE', assistant)}"
        f"{{% generation %}}{SAID}{end}{{% endgeneration %}}{{% else %}}{header.replace('ROLE', '{{ m.role }}')}"
        f"{{{{ m.content }}}}{end}{{% endif %}}{after}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header.replace('ROLE', assistant)}{{% endif %}}"
    )


TEMPLATES = {
    "chatml": template("", "<|im_start|>ROLE\n", "<|im_end|>", "{{ '\\n' }}"),
    "llama 3": template("<s>", "<|start|>ROLE<|stop|>\n\n", "<|eot|>"),
    "gemma": template("<s>", "<turn>ROLE\n", "<end_of_turn>", "{{ '\\n' }}", assistant="model"),
}
MARKERS = ["<|im_start|>", "<|im_end|>", "<|start|>", "<|stop|>", "<|eot|>", "<turn>", "<end_of_turn>"]
USER, REPLY = {"role": "user", "content": "Any ships?"}, {"role": "assistant", "content": "Two since dawn."}
SYSTEM, TOOL = {"role": "system", "content": "Be brief."}, {"type": "function", "function": {"name": "tide"}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
CALLING = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "14:05"},
    REPLY,
]
SHARE_GPT = [
    {"from": "human", "value": USER["content"]},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Brest"}}'},
    {"from": "observation", "value": "14:05"},
    {"from": "gpt", "value": REPLY["content"]},
]
ROWS = {
    "openai": ({"messages": [SYSTEM, USER, REPLY, USER, REPLY]}, [SYSTEM, USER, REPLY, USER, REPLY]),
    "tools": ({"messages": CALLING, "tools": [TOOL]}, CALLING),
    "null content": ({"messages": [USER, CALLING[1] | {"content": None}, *CALLING[2:]], "tools": [TOOL]}, CALLING),
    "parts": ({"messages": [USER | {"content": [{"type": "text", "text": "Any ships?"}]}, REPLY]}, [USER, REPLY]),
    "sharegpt": ({"conversations": SHARE_GPT, "system": "Be brief.", "tools": json.dumps([TOOL])}, [SYSTEM, *CALLING]),
    "trl": ({"prompt": [SYSTEM, USER], "completion": [REPLY]}, [SYSTEM, USER, REPLY]),
    "response": ({"Prompt": [SYSTEM, USER], "Response": [REPLY]}, [SYSTEM, USER, REPLY]),
    "alpaca": (
        {"instruction": "Any", "input": "ships?", "output": "Two since dawn.", "system": "Be brief."},
        [SYSTEM, {"role": "user", "content": "Any\nships?"}, REPLY],
    ),
}


def chat_tokenizer(chat_template):
    tokenizer = fixtures.byte_tokenizer(bos_token="<s>", eos_token="</s>")
    tokenizer.add_special_tokens({"extra_special_tokens": MARKERS})
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained("tokenizer")
    return tokenizer


def encoded(row):
    fixtures.write_rows(Path("chat.jsonl"), [row])
    [passage] = open_source(["chat.jsonl"], Reading(Settings())).in_order()
    encoder = Encoder(AutoTokenizer(locate("tokenizer"), False), 1000)
    [window] = encoder.windows(*encoder.tokens([passage]))
    return window, encoder.said


@pytest.mark.parametrize("style", TEMPLATES)
def test_each_shape_of_row_gives_the_templates_tokens_and_its_assistant_mask(style):
    tokenizer = chat_tokenizer(TEMPLATES[style])
    for shape, (row, turns) in ROWS.items():
        tools = [TOOL] if "tools" in row else None
        expected = tokenizer.apply_chat_template(turns, tools=tools, return_assistant_tokens_mask=True)
        ids, mask = expected["input_ids"], expected["assistant_masks"]
        last = len(mask) - mask[::-1].index(1)
        window, said = encoded(row)
        assert window.inputs.tolist() == ids[: last - 1] and not said, shape
        assert window.targets.tolist() == [it if own else IGNORED for it, own in zip(ids, mask, strict=True)][1:last], (
            shape
        )


def test_a_template_that_rewrites_earlier_turns_still_has_each_reply_scored():
    thinking = "{% if loop.last %}<think></think>{% endif %}{{ m.content }}{% for call"
    tokenizer = chat_tokenizer(TEMPLATES["chatml"].replace("{{ m.content }}{% for call", thinking))
    window, _ = encoded({"messages": [USER, REPLY, REPLY, USER, REPLY]})
    reply = "Two since dawn.<|im_end|>"
    assert tokenizer.decode(window.targets[window.targets != IGNORED]) == f"{reply}{reply}<think></think>{reply}"


def test_what_a_template_leaves_out_is_named():
    chat_tokenizer("{% for m in messages if m.role in ('user', 'assistant') %}<turn>{{ m.content }}<|eot|>{% endfor %}")
    _, said = encoded({"messages": [SYSTEM, *CALLING], "tools": [TOOL]})
    parts = {re.search("leaves out (.*), so", message)[1] for message in said}
    assert parts == {"the list of tools", "tool calls", "text of the role system", "text of the role tool"}


def test_generation_stops_at_the_turns_end_here_and_in_transformers(cli, families):
    chat_tokenizer(TEMPLATES["gemma"])
    rows = [{"messages": [USER | {"content": f"Is {at} free?"}, REPLY | {"content": "the value"}]} for at in range(80)]
    fixtures.write_rows(Path("chat.jsonl"), rows)
    flags = ("--tokenizer", "tokenizer", "--steps", 40, "--learning-rate", 1e-2, "--anchor", 0, "--accumulation", 1)
    cli("train", "--base", families("llama"), "--data", "chat.jsonl", *flags, "--output", "run")
    found = cli("evaluate", "--base", "run", "--data", "chat.jsonl", "--max-documents", 3, "--predictions", "out.jsonl")
    [*_, reply] = transformers.pipeline("text-generation", "run/model")([USER], do_sample=False)[0]["generated_text"]
    assert found["exact_match"] == 1 and reply["content"] == "the value"


def test_documents_and_conversations_mix_as_data_and_as_replay(cli, job, families, notes):
    Path("folder").mkdir()
    shutil.copy(notes, "folder")
    fixtures.write_rows(
        Path("folder/chat.jsonl"), [{"messages": [USER | {"content": str(at)}, REPLY]} for at in range(50)]
    )
    flags = [*job, "--base", families("llama"), "--steps", 2]
    assert (
        read(cli("train", *flags, "--data", "folder", "--chat-template")["output"] + "/config.json")["stage"] == "sft"
    )
    assert "retain_loss" in cli("train", *flags, "--replay-data", "folder/chat.jsonl")
    assert "running text" in cli.fails("train", *flags, "--stage", "sft")
    assert "no chat template" in cli.fails("train", *job, "--data", "folder")


@pytest.mark.parametrize("family", ["llama", "openllm"])
def test_a_marker_in_plain_text_is_spelled_with_a_warning_or_parsed_on_request(cli, families, base, family):
    fixtures.write_rows(Path("a.jsonl"), ["<s>the</s>the</s>"])
    flags = ("inspect", "--data", "a.jsonl", "--base", base if family == "openllm" else families(family))
    spelled, parsed = cli(*flags), cli(*flags, "--special-tokens", "parse")
    assert "--special-tokens" in spelled["warnings"][0] and not parsed["warnings"]
    assert parsed["tokens"] <= 6 < spelled["tokens"]


def tokens_of(row, chat_template):
    tokenizer = chat_tokenizer(chat_template)
    [passage] = open_source([str(fixtures.write_rows(Path("row.jsonl"), [row]))], Reading(Settings())).in_order()
    encoder = Encoder(AutoTokenizer(locate("tokenizer"), False), 512)
    [window] = encoder.windows(encoder.tokens([passage])[0])
    return tokenizer.decode(window.inputs), tokenizer.decode(window.targets[window.targets != IGNORED]), encoder.said


@pytest.mark.parametrize("history", [[USER, REPLY], [["Any ships?", "Two since dawn."]]])
@pytest.mark.parametrize("stored", [list, json.dumps])
def test_history_is_read_in_either_shape(history, stored):
    read_text, _, _ = tokens_of(
        {"instruction": "More?", "output": "No.", "history": stored(history)}, TEMPLATES["gemma"]
    )
    assert (
        "<turn>user\nAny ships?<end_of_turn>\n<turn>model\nTwo since dawn.<end_of_turn>\n<turn>user\nMore?" in read_text
    )


def test_a_call_that_ends_with_its_own_marker_does_not_take_in_the_tools_answer():
    own_end = template("", "<|start|>ROLE\n", "{{ '<|stop|>' if m.tool_calls else '<|eot|>' }}")
    _, scored, _ = tokens_of({"messages": CALLING}, own_end)
    assert scored.endswith("]<|stop|>Two since dawn.<|eot|>")


def test_a_dropped_call_is_named_even_if_its_name_stands_in_the_text():
    turns = [USER | {"content": "When is the tide?"}, *CALLING[1:]]
    _, _, said = tokens_of({"messages": turns, "tools": [TOOL]}, fixtures.CHAT_TEMPLATE)
    assert "leaves out tool calls" in str(said) and "leaves out the list of tools" in str(said)


def test_a_system_prompt_beside_a_plain_pair_is_not_dropped(cli):
    fixtures.write_rows(Path("rows.jsonl"), [{"system": "Be brief.", "prompt": "Any ships?", "completion": "Two."}])
    assert "Add --chat-template" in cli.fails("inspect", "--data", "rows.jsonl")


def test_a_reply_that_quotes_the_end_marker_is_scored_whole():
    _, scored, _ = tokens_of(
        {"messages": [USER, REPLY | {"content": "It ends in <|eot|> here."}]}, TEMPLATES["llama 3"]
    )
    assert scored == "It ends in <|eot|> here.<|eot|>"


OPENINGS = {
    "has a switch": "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    "always thinks": "<think>\n{{ '' }}",
    "never thinks": "",
}


@pytest.mark.parametrize("kind", OPENINGS)
def test_a_reply_begins_after_any_thought(families, kind):
    tokenizer = AutoTokenizer(locate(str(families("llama"))), trust_remote_code=False)
    tokenizer.inner.chat_template = "{{ messages[0].content }} Reply:" + OPENINGS[kind]
    thought = "" if kind == "never thinks" else "<think></think>"
    assert tokenizer.decode(without_thinking(tokenizer, "Why?")).replace("\n", "") == f"Why? Reply:{thought}"
