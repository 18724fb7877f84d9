"""`agent-r1 train`: train a model, or resume its run."""

from functools import partial

from agent_r1.trainer import main_agent_ppo

build_parser = partial(main_agent_ppo.build_parser, "agent-r1 train")
main = partial(main_agent_ppo.main, prog="agent-r1 train")
