"""The penalties as their makers define them, one token at a time."""

import numpy as np


def penalize(logits, penalties, prompt, output):
    """`logits` must be the model's own: the repetition penalty depends on their signs."""
    logits = np.array(logits, np.float64)
    for token, bias in penalties.logit_bias:
        logits[token] += bias
    # transformers' RepetitionPenaltyLogitsProcessor, which sees the prompt too.
    for token in {*prompt, *output}:
        if logits[token] < 0:
            logits[token] *= penalties.repetition
        else:
            logits[token] /= penalties.repetition
    # OpenAI's, which count the tokens that were sampled.
    for token in set(output):
        logits[token] -= output.count(token) * penalties.frequency + penalties.presence
    return logits
