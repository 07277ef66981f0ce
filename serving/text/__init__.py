"""Between text and token ids: chat templates, detokenizing, stop strings, reasoning, tool calls."""
