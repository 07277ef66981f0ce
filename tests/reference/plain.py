"""The model and its MTP layer in NumPy's float64, with no cache and none of the engine's code.

transformers has no later draft steps to compare with, so this is their reference. It is checked
against expected.json.
"""

import json
from pathlib import Path

import numpy as np

from tests.glm_jax.checkpoints import SCALE, expand, tensors_of


class Plain:
    def __init__(self, model):
        self.c = json.loads(Path(model, "config.json").read_text())
        raw = tensors_of(model)
        block = self.c.get("quantization_config", {}).get("weight_block_size")
        self.w = {
            n: expand(t, raw.get(n + SCALE), block).astype(float)
            for n, t in raw.items()
            if SCALE not in n
        }

    def states(self, tokens):
        h = self.w["model.embed_tokens.weight"][tokens]
        allowed = None
        for layer in range(self.c["num_hidden_layers"]):
            h, allowed = self._layer(f"model.layers.{layer}.", h, allowed)
        return self._norm(h, "model.norm")

    def logits(self, states):
        return states @ self.w["lm_head.weight"].T

    def logprobs(self, states):
        logits = self.logits(states)
        return logits - np.logaddexp.reduce(logits, -1, keepdims=True)

    def drafts(self, tokens, states, count):
        """Greedy guesses at what follows `tokens`, with log-probabilities.

        `states` has the final states of all but the last token.
        """
        name = f"model.layers.{self.c['num_hidden_layers']}."
        tokens = list(tokens)
        guesses = []
        first = None
        for _ in range(count):
            embedded = self._norm(self.w["model.embed_tokens.weight"][tokens[1:]], name + "enorm")
            joined = self._linear(
                np.hstack([embedded, self._norm(states, name + "hnorm")]), name + "eh_proj"
            )
            h, allowed = self._layer(name, joined, None, last_row_reads=first)
            if first is None and self.c.get("index_share_for_mtp_iteration"):
                first = np.flatnonzero(allowed[-1])
            states = np.vstack([states, self._norm(h[-1:], name + "shared_head.norm")])
            logprobs = self.logprobs(states[-1])
            tokens.append(int(logprobs.argmax()))
            guesses.append((tokens[-1], logprobs.max()))
        return guesses

    def _layer(self, name, h, allowed, last_row_reads=None):
        c = self.c
        at = name + "self_attn."
        x = self._norm(h, name + "input_layernorm")
        nope = c["qk_nope_head_dim"]
        rank = c["kv_lora_rank"]
        heads = c["num_attention_heads"]
        latent = self._norm(self._linear(x, at + "q_a_proj"), at + "q_a_layernorm")
        if at + "indexer.wk.weight" in self.w:
            allowed = self._choose(at + "indexer.", x, latent)
        elif allowed is None:
            allowed = np.tri(len(h), dtype=bool)
        if last_row_reads is not None:
            allowed[-1] = np.isin(np.arange(len(h)), last_row_reads)
        q = self._linear(latent, at + "q_b_proj").reshape(len(h), heads, -1)
        row = self._linear(x, at + "kv_a_proj_with_mqa")
        kv = self._linear(
            self._norm(row[:, :rank], at + "kv_a_layernorm"), at + "kv_b_proj"
        ).reshape(len(h), heads, -1)
        scores = np.einsum("thd,shd->hts", q[..., :nope], kv[..., :nope], optimize=True)
        scores += np.einsum(
            "thd,sd->hts", self._rotate(q[..., nope:]), self._rotate(row[:, rank:]), optimize=True
        )
        weights = np.exp(scores / q.shape[-1] ** 0.5) * allowed
        mixed = np.einsum(
            "hts,shd->thd", weights / weights.sum(-1, keepdims=True), kv[..., nope:], optimize=True
        )
        h = h + self._linear(mixed.reshape(len(h), -1), at + "o_proj")
        return h + self._feed_forward(
            name + "mlp.", self._norm(h, name + "post_attention_layernorm")
        ), allowed

    def _choose(self, name, x, latent):
        rope = self.c["qk_rope_head_dim"]
        k = self._linear(x, name + "wk")
        k = (k - k.mean(-1, keepdims=True)) / (k.var(-1, keepdims=True) + 1e-6) ** 0.5
        k = k * self.w[name + "k_norm.weight"] + self.w[name + "k_norm.bias"]
        q = self._linear(latent, name + "wq_b").reshape(len(x), self.c["index_n_heads"], -1)
        q, k = (np.concatenate([self._rotate(v[..., :rope]), v[..., rope:]], -1) for v in (q, k))
        causal = np.tri(len(x), dtype=bool)
        scores = (self._linear(x, name + "weights_proj")[..., None] * np.maximum(q @ k.T, 0)).sum(1)
        order = np.argsort(np.where(causal, -scores, np.inf), kind="stable")
        return causal & (order.argsort() < self.c["index_topk"])

    def _feed_forward(self, name, x):
        if name + "gate.weight" not in self.w:
            return self._mlp(name, x)
        scores = 1 / (1 + np.exp(-self._linear(x, name + "gate")))
        ranks = np.argsort(-scores - self.w[name + "gate.e_score_correction_bias"]).argsort()
        gates = scores * (ranks < self.c["num_experts_per_tok"])
        gates *= self.c["routed_scaling_factor"] / gates.sum(-1, keepdims=True)
        routed = sum(
            gate[:, None] * self._mlp(f"{name}experts.{e}.", x) for e, gate in enumerate(gates.T)
        )
        return routed + self._mlp(name + "shared_experts.", x)

    def _mlp(self, name, x):
        gate = self._linear(x, name + "gate_proj")
        return self._linear(
            gate / (1 + np.exp(-gate)) * self._linear(x, name + "up_proj"), name + "down_proj"
        )

    def _rotate(self, x):
        theta = self.c.get("rope_parameters", self.c)["rope_theta"]
        speeds = theta ** (-np.arange(0, x.shape[-1], 2) / x.shape[-1])
        turns = np.exp(1j * np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) * speeds)
        return (np.ascontiguousarray(x).view(complex) * turns).view(float)

    def _linear(self, x, name):
        return x @ self.w[name + ".weight"].T

    def _norm(self, x, name):
        return (
            self.w[name + ".weight"]
            * x
            / (np.mean(x * x, -1, keepdims=True) + self.c["rms_norm_eps"]) ** 0.5
        )
