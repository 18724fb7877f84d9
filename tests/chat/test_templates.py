"""Settings of the chat template, and the template that a checkpoint carries."""

import openai
import pytest
import yaml
from transformers import AutoTokenizer

from agent_r1 import AgentR1Error, cli, rollout, train
from agent_r1.chat.loading import load_chat_format
from agent_r1.runs.diagnosis import diagnose
from agent_r1.trainer.metrics import rollout_metrics
from tests.helpers import tiny
from tests.helpers.agents import ECHO_REWARD
from tests.helpers.formats import HERMES, family_format
from tests.helpers.support import configure, make_task, play, play_flow, read_rollouts

QUESTION = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Ädds.", "parameters": {"type": "object"}}}]
WITH_A_TOOL = [
    "agent={default_agent_flow:agent_env_loop,flow_args:{env_type:tool,tools:['recipes.gsm8k.tool:CalcGsm8kReward']}}",
    "data.max_prompt_length=2000",
]


def saved(folder, template):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template
    return str(tiny.save_model(folder, tokenizer=tokenizer))


def test_template_arguments_come_from_the_run_and_then_from_the_request(stock_template, tmp_path):
    config = configure("data.apply_chat_template_kwargs.enable_thinking=false")
    chat = load_chat_format(saved(tmp_path, stock_template("qwen3")), config, pytest.fail)

    @rollout
    async def agent(task, config):
        ask = config.async_client().chat.completions.create
        await ask(model="", messages=QUESTION)
        await ask(model="", messages=QUESTION, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
        with pytest.raises(openai.BadRequestError, match="'chat_template' is not a variable"):
            await ask(model="", messages=QUESTION, extra_body={"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})

    (episode,), prompts = play_flow(chat, ["a", "b"], agent)
    assert episode.error is None, episode.traceback
    assert prompts[0] == prompts[1] + "<think>\n\n</think>\n\n"


def test_an_argument_that_the_template_lacks_is_named(tiny_model):
    said = []
    load_chat_format(str(tiny_model), configure("data.apply_chat_template_kwargs.enable_thinkng=false"), said.append)
    assert "no use of enable_thinkng" in said[0]


def test_replies_that_end_in_their_reasoning_are_named(stock_template):
    chat = family_format(stock_template, "Qwen3.5")
    episodes, _ = play(chat, ["Let me see", "a</think>b"], [make_task(truth=0.0)], *ECHO_REWARD, "rollout.n=2")
    found = {finding.name: finding for finding in diagnose([rollout_metrics(episodes)])}["ended_in_reasoning"]
    assert found.problem.startswith("50%") and "enable_thinking=false" in found.advice


def test_another_template_and_a_base_model(tmp_path):
    base, said = saved(tmp_path, None), []
    turns = [*QUESTION, {"role": "assistant", "content": "hi"}, *QUESTION]
    prompt = load_chat_format(base, configure(), said.append).render(turns)
    assert prompt == "User:\nhello\n\nAssistant:\nhi<|im_end|>\n\nUser:\nhello\n\nAssistant:\n"
    assert "has no chat template" in said[0]
    (file := tmp_path / "own.jinja").write_text(" Q: {{ messages[-1].content }} A:")
    assert load_chat_format(base, configure(f"model.custom_chat_template={file}")).render(turns) == " Q: hello A:"
    file.write_text("{% if %}")
    for setting, message in [(file, "mistake in line 1"), (tmp_path / "none.jinja", "Jinja template, or its file")]:
        with pytest.raises(AgentR1Error, match=message):
            load_chat_format(base, configure(f"model.custom_chat_template={setting}"))


def test_a_saved_tokenizer_gives_a_server_the_prompts_of_the_run(stock_template, tmp_path):
    chat = load_chat_format(saved(tmp_path / "model", stock_template("smollm2")))
    chat.tokenizer.save_pretrained(tmp_path / "model")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "unit": "7"}}}
    results = [{"role": "tool", "content": text} for text in "xy"]
    served = AutoTokenizer.from_pretrained(tmp_path / "model").apply_chat_template(
        [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call, call]}, *results],
        tools=TOOLS,
        add_generation_prompt=True,
        tokenize=False,
    )
    answers = "<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response>"
    trained = [*QUESTION, {"role": "assistant", "content": f"{HERMES}\n{HERMES}"}, {"role": "user", "content": answers}]
    assert served == chat.render(trained, TOOLS) == load_chat_format(str(tmp_path / "model")).render(trained, TOOLS)
    assert served.count("Ädds.") == 1


def test_a_run_that_began_with_hermes_keeps_it(stock_template, tiny_run, tmp_path, capsys):
    settings = [*tiny_run, f"model.path={saved(tmp_path / 'model', stock_template('qwen3_coder'))}", *WITH_A_TOOL]
    settings += ["data.train_batch_size=1", "trainer={val_before_train:false,test_freq:-1}"]
    folder = train(configure(*settings, "trainer.total_training_steps=1", "model.tool_format=hermes"))
    # As a release that knew no other format left it.
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    del stored["actor_rollout_ref"]["model"]["tool_format"]
    (folder / "config.yaml").write_text(yaml.safe_dump(stored))
    (folder / "checkpoints/step_1/huggingface/chat_template.jinja").write_text(stock_template("qwen3_coder"))

    assert cli.main(["export", str(folder), str(tmp_path / "out")]) == 0
    assert load_chat_format(str(tmp_path / "out")).call_format.name == "Hermes"
    assert cli.main(["eval", str(folder), "trainer.test_freq=1", "--output", str(tmp_path / "eval")]) == 0
    assert "You can use these tools" in read_rollouts(tmp_path / "eval", "val_000000")[0]["prompt_text"]
    for step in (2, 3):
        train(configure(*settings, f"trainer.total_training_steps={step}"))
        assert "You can use these tools" in read_rollouts(folder, f"train_00000{step}")[0]["prompt_text"]
    capsys.readouterr()
    train(configure(*settings, "trainer={total_training_steps:1,resume_mode:disable}"))
    assert "Tool calls: Qwen XML" in capsys.readouterr().out
