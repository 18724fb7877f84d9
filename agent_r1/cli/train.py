"""agent-r1 train"""

from agent_r1.trainer import main_agent_ppo


def main(argv: list[str]) -> int:
    return main_agent_ppo.main(argv, prog="agent-r1 train")
