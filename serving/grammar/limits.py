"""How much work llguidance may spend on a grammar. The gateway and the workers use the same."""

from llguidance import LLParserLimits

# Verbose errors would quote the output, which must stay out of logs.
PARSER_LIMITS = LLParserLimits(verbose_errors=False)
