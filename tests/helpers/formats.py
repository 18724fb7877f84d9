"""Each family's stock template, and a call as the family's own documents spell it."""

import json
import re

from agent_r1.chat.format import ChatFormat
from tests.helpers import tiny

HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "unit": "7"}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n"
    "<parameter=unit>\n7\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n"
    "<arg_key>unit</arg_key>\n<arg_value>7</arg_value>\n</tool_call>"
)
JSON = '{"a": 2, "unit": "7"}'
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
THINK = "<think>\n{}\n</think>\n\n"
OPENED = "{}\n</think>\n\n"
CHANNELS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"

FAMILIES = {
    # The template, its format, a call, and how reasoning is written.
    "Qwen2.5": ("qwen2_5", "Hermes", HERMES, THINK),
    "Qwen3": ("qwen3", "Hermes", HERMES, THINK),
    "Qwen3.5": ("qwen3_5_think", "Qwen XML", XML, OPENED),
    "Qwen3.6": ("qwen3_6", "Qwen XML", XML, OPENED),
    "Qwen3-Coder": ("qwen3_coder", "Qwen XML", XML, THINK),
    "GLM-4.5": ("glm4moe", "GLM", GLM, "\n<think>{}</think>\n"),
    "Llama 3.1": ("llama3_1", "Llama 3", f'{{"name": "add", "parameters": {JSON}}}', THINK),
    "DeepSeek V3": (
        "deepseekv3_v4",
        "DeepSeek V3",
        DEEPSEEK.format(f"function<｜tool▁sep｜>add\n```json\n{JSON}\n```"),
        THINK,
    ),
    "DeepSeek V3.1": ("deepseekv3_v5", "DeepSeek V3.1", DEEPSEEK.format(f"add<｜tool▁sep｜>{JSON}"), THINK),
    "Mistral": ("mistral_medium_3_5", "Mistral", f"[TOOL_CALLS]add[ARGS]{JSON}", "[THINK]{}[/THINK]"),
    "Gemma 4": (
        "gemma4",
        "Gemma 4",
        '<|tool_call>call:add{a:2,unit:<|"|>7<|"|>}<tool_call|>',
        "<|channel>thought\n{}\n<channel|>",
    ),
    "gpt-oss": (
        "gptoss",
        "Harmony",
        f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{JSON}",
        CHANNELS,
    ),
    "LFM2": ("lfm2_2_5", "LFM2", "<|tool_call_start|>[add(a=2, unit='7')]<|tool_call_end|>", THINK),
    "OLMo 3": ("olmo3_instruct", "OLMo 3", '<function_calls>add(a=2, unit="7")</function_calls>', THINK),
    "Gemma 3": ("gemma3", "Hermes", HERMES, THINK),
    "Phi-4-mini": ("phi4_mini", "Hermes", HERMES, THINK),
    "SmolLM2": ("smollm2", "Hermes", HERMES, THINK),
}
TYPES = {"a": "integer", "unit": "string", "exact": "boolean"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
PROPERTIES["note"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": PROPERTIES}}
ADD_TOOL = [{"type": "function", "function": ADD}]
USUAL = {"a": 2, "unit": "7"}
WHOLE = f'{{"name": "add", "arguments": {JSON}}}'
LLAMA = f'{{"name": "add", "parameters": {JSON}}}'
SPELLINGS = [
    # What models write beside their template's spelling: the family, vLLM's parser, a reply, and its calls' arguments.
    ("Qwen2.5", "hermes", f"<tool_call>{WHOLE}", [USUAL]),
    ("Qwen2.5", "granite4", f'<tool_call>\n{{"name": "add", "arguments": {json.dumps(JSON)}}}\n</tool_call>', [USUAL]),
    ("Gemma 3", "granite", f"<|tool_call|>[{WHOLE}]", [USUAL]),
    ("Phi-4-mini", "phi4_mini_json", f"Well. functools[{WHOLE}, {LLAMA}]", [USUAL] * 2),
    ("Phi-4-mini", "phi4_mini_json", "Use functools.reduce.", []),
    ("Llama 3.1", "llama3_json", f"<|python_tag|>{LLAMA}; {WHOLE}", [USUAL] * 2),
    ("Llama 3.1", "llama3_json", f"Sure:\n```json\n{json.dumps(json.loads(LLAMA), indent=2)}\n```", [USUAL]),
    ("Llama 3.1", "llama3_json", f'{{"type": "function", {LLAMA[1:]}', [USUAL]),
    ("Llama 3.1", "llama3_json", '{"name": "Bob", "age": 3}', []),
    ("OLMo 3", "olmo3", 'add(a=2, unit="7")', [USUAL]),
    (
        "OLMo 3",
        "olmo3",
        "<function_calls>\n  add(a=2)\n  add(exact=true)\n</function_calls>",
        [{"a": 2}, {"exact": True}],
    ),
    ("OLMo 3", "olmo3", "It is 9.", []),
    ("LFM2", "lfm2", "<|tool_call_start|> [add(a=2, unit='7')]", [USUAL]),
    ("DeepSeek V3", "deepseek_v3", FAMILIES["DeepSeek V3"][2].removesuffix("<｜tool▁calls▁end｜>"), [USUAL]),
    ("DeepSeek V3.1", "deepseek_v31", DEEPSEEK.format(f"add<｜tool▁sep｜> {JSON} "), [USUAL]),
    ("Mistral", "mistral", f"[TOOL_CALLS]add{JSON}[TOOL_CALLS]add[ARGS]{JSON}", [USUAL] * 2),
    ("Mistral", "mistral", '[TOOL_CALLS][{"name": "add"}]', [{}]),
    ("Qwen3-Coder", "qwen3_coder", XML.removeprefix("<tool_call>\n"), [USUAL]),
    ("Qwen3-Coder", "qwen3_coder", XML.removesuffix("</tool_call>"), [USUAL]),
    ("Qwen3-Coder", "qwen3_coder", XML.replace("</parameter>\n", "", 1), [USUAL]),
    ("Qwen3-Coder", "qwen3_coder", XML.replace("=a>\n2", "=exact>\nFalse"), [{"exact": False, "unit": "7"}]),
    ("Qwen3-Coder", "qwen3_coder", XML.replace("=unit>\n7", "=note>\n3.10"), [{"a": 2, "note": "3.10"}]),
    ("GLM-4.5", "glm45", GLM.removesuffix("</tool_call>"), [USUAL]),
    ("GLM-4.5", "glm45", GLM.replace(">7<", ">  x = 1\n<").replace(">2<", ">02<"), [{"a": 2, "unit": "  x = 1\n"}]),
    ("GLM-4.5", "glm45", GLM.replace(">a<", ">exact<").replace(">2<", ">True<"), [{"exact": True, "unit": "7"}]),
    ("Gemma 4", "gemma4", '<|tool_call>call:add{a:<|"|>2<|"|>,unit:7}', [USUAL]),
    ("gpt-oss", None, f"<|channel|>commentary to=add <|constrain|>json<|message|>{JSON}", [USUAL]),
    ("gpt-oss", None, f"<|channel|>analysis to=functions.add<|message|>{JSON}", [USUAL]),
]
TAG = re.compile(r"<[|｜/]?[a-z_▁\"]+[|｜]?>|\[/?[A-Z_]+]")


def answer(family, text):
    return f"<|channel|>final<|message|>{text}" if family == "gpt-oss" else text


def family_format(stock_template, family, special_tags=True, **options):
    """Real tokenizers hold these tags as special tokens, and a model may also spell them out."""
    name, _, call, reasoning = FAMILIES[family]
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = stock_template(name), "<|endoftext|>"
    if special_tags:
        tokenizer.add_tokens(
            sorted(
                {*TAG.findall(call + reasoning), "<answer>", "</answer>", "<|eot_id|>", "<|tool_response>", "<|call|>"}
            ),
            special_tokens=True,
        )
    return ChatFormat(tokenizer, [0], **options)
