"""How much work llguidance may spend on a grammar."""

from llguidance import LLParserLimits

# A worker's. They bound how long one mask can hold up every other stream. A row of the parser
# costs the square of its items.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=5_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=400_000,
    step_max_items=50_000,
    verbose_errors=False,  # They would quote the output, which must stay out of logs.
)
# The gateway tries out each pattern and regex that a client wrote under these, which leave
# a worker room to spare.
TRIAL_LIMITS = LLParserLimits(step_max_items=10_000, max_lexer_states=20_000, verbose_errors=False)
