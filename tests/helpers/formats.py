"""Each family's stock template, and a call as the family's own documents spell it."""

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
