"""Between text and token ids: the chat template, detokenizing, stop strings, reasoning and tool calls."""
