"""How much work llguidance may spend on a grammar."""

from llguidance import LLParserLimits

# A worker's. They are above llguidance's defaults, so that whatever the gateway accepts has room.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=40_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_000_000,
    step_max_items=200_000,
    verbose_errors=False,  # They would quote the output, which must stay out of logs.
)
# The gateway tries out each pattern and regex that a client wrote under these.
TRIAL_LIMITS = LLParserLimits(step_max_items=10_000, max_lexer_states=20_000, verbose_errors=False)
