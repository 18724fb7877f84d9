"""The server that mcp_tools.py starts."""

from mcp.server import MCPServer

server = MCPServer("warehouse", log_level="WARNING")


@server.tool()
def stock(shelf: int) -> int:
    """How many boxes are on a shelf."""
    return shelf * 37 % 101


if __name__ == "__main__":
    server.run()
