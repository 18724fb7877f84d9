"""The WebShop flow: the core's loop over a shop, whose server the run starts unless it is given a URL."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

from agent_r1 import AgentEnv, AgentEnvLoop, register_flow
from agent_r1.data.release import require_data
from agent_r1.errors import ConfigError
from agent_r1.services.managed import Service
from recipes.webshop.env.full_catalog import ensure_index, has_index
from recipes.webshop.env.nouns import require_packages
from recipes.webshop.env.shop_env import CompactShopEnv, ShopEnv
from recipes.webshop.layout import GOALS, RELEASE_MEGABYTES, STORE


@register_flow("webshop_agent")
class WebShopAgentFlow(AgentEnvLoop):
    def __init__(self, data_dir: str, env_url: str | None, env_timeout: float, **env_args: Any) -> None:
        if not env_timeout > 0:
            raise ConfigError("recipe.env_timeout must be a positive number of seconds.")
        super().__init__(CompactShopEnv if env_args.get("prompt_style") == "compact" else ShopEnv, **env_args)
        self._data_dir = Path(data_dir).expanduser().absolute()
        self._service = Service(
            "WebShop",
            "recipes.webshop.env.server:create_app",
            {"data_dir": str(self._data_dir)},
            url=str(env_url) if env_url else None,
            url_key="recipe.env_url",
            timeout=env_timeout,
        )

    def make_env(self, **row: Any) -> AgentEnv:
        """Make the environment, after starting or checking the shop. A run calls this before it loads the model."""
        if not self._service.url:
            _prepare_shop(self._data_dir)
        return super().make_env(env_kwargs={**(row.get("env_kwargs") or {}), "client": self._service.connect()})


@cache
def _prepare_shop(data_dir: Path) -> None:
    """Check the shop's data and packages, and build its index here, where the user sees why that takes minutes."""
    require_data("webshop", data_dir, [data_dir / STORE, data_dir / GOALS], RELEASE_MEGABYTES)
    require_packages()
    if not has_index(data_dir):
        print(f"Indexing {data_dir / STORE}. This happens once, and takes minutes for the full shop.", file=sys.stderr)
        ensure_index(data_dir)
