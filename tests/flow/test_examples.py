import pytest

from tests.helpers.examples import SMALL, assert_trained_twice, example, played
from tests.helpers.support import make_task, tool_call


@pytest.mark.parametrize("name", ["text_to_sql", "mcp_tools"])
def test_it_trains(name, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_trained_twice(example(name).main(SMALL | {"model.path": tiny_model}), tiny_model)


def test_sql_is_judged_by_its_rows_and_can_only_read(chat):
    module = example("text_to_sql")
    task = make_task(truth="SELECT COUNT(*) FROM orders WHERE city = 'Oslo'")
    queries = ["DROP TABLE orders", "ATTACH 'x' AS x", "SELECT COUNT(*) FROM orders a, orders b, orders c, orders d"]
    replies = [tool_call("run_sql", query=query) for query in [*queries, "SELECT COUNT(*) FROM orders"]]
    replies.append("```sql\nselect sum(city = 'Oslo') from orders;\n```")
    episode, prompts = played(chat, replies, task, reward=module.same_rows, tools=[module.run_sql])
    assert (episode.reward, episode.metrics["tool_errors"]) == (1, 3) and "[[83]]" in prompts[-1]
    assert [module.same_rows("", reply, task.ground_truth) for reply in ("SELECT 16", "SELECT x", "17")] == [0, 0, 0]


def test_an_mcp_server_answers_the_models_calls(chat):
    module = example("mcp_tools")
    with module.tools_of(module.SERVER) as tools:
        replies = [tool_call("stock", shelf="top"), tool_call("stock", shelf=3), "10"]
        episode, prompts = played(chat, replies, make_task(truth=10), reward=module.last_number, tools=tools)
    assert (episode.reward, episode.metrics["malformed_tool_calls"]) == (1, 1)
    assert "How many boxes are on a shelf." in prompts[0] and "<tool_response>\n10\n" in prompts[2]
