"""Between text and token ids: the chat template, detokenizing, stop strings and reasoning."""
