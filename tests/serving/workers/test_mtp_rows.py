"""The MTP layer's rows change no output, so they are checked by the draft that they lead to."""

import hashlib

import jax
import numpy as np

from experiments.deployment import wait_until
from glm_jax.batch import Batch
from glm_jax.forward import run_layers
from glm_jax.model import describe_layer, specs
from kvstore.prefix_tree import extend_keys
from sharding.mesh import BY_RANK, program
from tests.models import GLM52, TOLERANCE, cases
from tests.serving.workers.harness import PAGE, deploy, is_idle


def draft(model, pools, batch, next_token):
    final, cache = run_layers(model, pools, batch)
    at, chosen = describe_layer(model.config, model.config.num_hidden_layers), None
    h, _ = model.layer(model.mtp(model.embed(next_token), final), chosen, at, batch, cache)
    return jax.nn.log_softmax(model.logits(model.mtp.final_norm(h)))


def test_the_rows_that_prefill_and_decode_wrote_give_the_reference_draft():
    case, position = cases(GLM52)[300], 20 * PAGE
    tokens = case["prompt"] + case["tokens"]
    with deploy() as server:
        server.complete(case["prompt"], 32)
        wait_until(lambda: is_idle(server))
        worker, (tree,) = server.decode, server.decode.scheduler.trees
        pages = tree.match(extend_keys([], worker.scheduler.epoch.salt(hashlib.sha256(b"").hexdigest()), tokens, PAGE))
    assert len(pages) == 20
    batch = Batch(np.array([[tokens[position]]]), np.array([[position]]), np.array([[*pages, 127]]))
    run = program(draft, worker.mesh, (specs(worker.model), BY_RANK, BY_RANK, BY_RANK), BY_RANK)
    logprobs = np.asarray(run(worker.model, worker.executor.pool.arrays, batch, np.array([tokens[position + 1]])))[0]
    assert logprobs.argmax() == case["drafts"][position + 1 - 300]
    assert abs(logprobs.max() - case["draft_logprobs"][position + 1 - 300]) < TOLERANCE
