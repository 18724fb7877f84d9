"""A conversation with a simulated customer, whose wish only it knows. The policy, a clerk, must find it out."""

from agent_r1 import AgentConfig, Episode, Task, rollout

CLERK = "You are a shop's clerk. Find out exactly what the customer wants, in few words, and offer it."
CUSTOMER = (
    "You are a customer who wants {wish}. Answer the clerk's questions briefly, and do not name your wish unasked. "
    "When the clerk offers you just that, answer with the one word {satisfied}."
)
SATISFIED = "DEAL"
MAX_TURNS = 3


@rollout(name="clerk")
async def converse(task: Task, config: AgentConfig) -> Episode:
    clerk, customer = config.async_client(), config.async_client("customer")
    # Each side sees the other as the user.
    ours = [{"role": "system", "content": CLERK}, {"role": "user", "content": task.instruction}]
    brief = CUSTOMER.format(wish=task["wish"], satisfied=SATISFIED)
    theirs = [{"role": "system", "content": f"{brief} You have said: {task.instruction}"}]
    for _ in range(MAX_TURNS):
        said = (await clerk.chat.completions.create(model=config.model, messages=ours)).choices[0].message.content or ""
        theirs.append({"role": "user", "content": said})
        answer = (await customer.chat.completions.create(model=config.model, messages=theirs)).choices[0].message
        if (answer.content or "").strip(" \n.!") == SATISFIED:
            # A clerk who only tells the customer what to say has sold nothing.
            return Episode(score=float(SATISFIED.lower() not in said.lower()))
        theirs.append({"role": "assistant", "content": answer.content or ""})
        ours += [{"role": "assistant", "content": said}, {"role": "user", "content": answer.content or ""}]
    return Episode(score=0.0)
