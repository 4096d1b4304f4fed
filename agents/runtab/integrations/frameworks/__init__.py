"""The integrations of agent frameworks and of the MCP client, which record runs and tool calls."""
