from agent_r1.data.identity import task_key as content_key

__all__ = ["content_key"]
