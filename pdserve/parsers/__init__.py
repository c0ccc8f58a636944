"""How models write reasoning and tool calls: reading them from a stream, and the grammars that enforce them."""
