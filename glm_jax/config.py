"""A checkpoint's config.json, checked."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from glm_jax.architectures import check_model_type
from glm_jax.checkpoint.files import MODELOPT_CONFIG, read_json
from glm_jax.config_spellings import standardize
from glm_jax.errors import SetupError
from glm_jax.quantization import UNQUANTIZED, Format, Quantization
from kvstore.layout import PageLayout, Part

LATENT = "latent"
INDEX = "index"
DTYPES = ("bfloat16", "float32")
MOST_CAUSES = 5  # How many invalid fields one error message lists.


class Config(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    """The fields have the Hub's names.

    A field with only one allowed value is here so that a config with another value is refused.
    """

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_nextn_predict_layers: NonNegativeInt = 0
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-5
    hidden_act: Literal["silu", "swish"] = "silu"  # Two names of one function.
    tie_word_embeddings: bool = False

    num_attention_heads: PositiveInt
    q_lora_rank: PositiveInt
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: Annotated[PositiveInt, Field(multiple_of=2)]
    v_head_dim: PositiveInt
    attention_bias: Literal[False] = False
    rope_theta: PositiveFloat
    rope_interleave: bool = True

    # These three are 0 in an architecture that has no indexer.
    index_topk: PositiveInt = 0
    index_n_heads: PositiveInt = 0
    index_head_dim: PositiveInt = 0
    indexer_rope_interleave: bool = True
    indexer_types: tuple[Literal["full", "shared"], ...] | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]+$")] | None = None
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: int = 2
    index_share_for_mtp_iteration: bool = False

    intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt
    moe_layer_freq: Literal[1] = 1
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
    )
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    # Of compute and cache.
    dtype: str = Field("bfloat16", validation_alias=AliasChoices("dtype", "torch_dtype"))
    quantization: Quantization = UNQUANTIZED
    # "dynamic" lets products with FP8 weights quantize their activations too.
    activation_scheme: str | None = None
    # Set by the loader, from the tensors' headers: by a stack's name, the format of each layer.
    stored_formats: tuple[tuple[str, tuple[tuple[int, Format], ...]], ...] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_one_spelling(cls, body: dict[str, Any]) -> dict[str, Any]:
        return standardize(body)

    @pydantic.field_validator("dtype")
    @classmethod
    def _computable(cls, dtype: str) -> str:
        return dtype if dtype in DTYPES else "bfloat16"

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("indexer_types", "index_topk_pattern", "mlp_layer_types"):
            kinds = getattr(self, name)
            if kinds and len(kinds) != self.num_hidden_layers:
                raise ValueError(
                    f"{name} has {len(kinds)} entries for {self.num_hidden_layers} layers"
                )
        if self.is_sparse and 0 not in self.indexed_layers:
            raise ValueError("layer 0 has no indexer, and no earlier layer to share one with")
        if self.is_sparse and self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError(
                f"index_head_dim {self.index_head_dim} is smaller than "
                f"qk_rope_head_dim {self.qk_rope_head_dim}"
            )
        if self.n_routed_experts % self.n_group or self.topk_group > self.n_group:
            raise ValueError(
                f"n_group must divide n_routed_experts ({self.n_routed_experts}) and be at least "
                f"topk_group ({self.topk_group}), and it is {self.n_group}"
            )
        choices = self.n_routed_experts // self.n_group * self.topk_group
        if self.num_experts_per_tok > choices:
            raise ValueError(
                f"num_experts_per_tok {self.num_experts_per_tok} is more than the {choices} "
                "experts that a token may choose from"
            )
        return self

    @classmethod
    def read(cls, folder: Path, dtype: str | None = None) -> "Config":
        """`dtype` replaces the checkpoint's."""
        if dtype not in (None, *DTYPES):
            raise SetupError(f"dtype is {dtype!r}; it must be {' or '.join(DTYPES)}")
        path = folder / "config.json"
        body = read_json(path)
        check_model_type(body, path)
        if dtype:
            body["dtype"] = dtype
        if not body.get("quantization_config") and (folder / MODELOPT_CONFIG).exists():
            body["quantization_config"] = read_json(folder / MODELOPT_CONFIG)
        try:
            return cls.model_validate(body)
        except pydantic.ValidationError as error:
            causes = [_describe(cause) for cause in error.errors()[:MOST_CAUSES]]
            raise SetupError(f"{path}: {'; '.join(causes)}") from error

    def replace(self, **fields: Any) -> "Config":
        assert fields.keys() <= Config.model_fields.keys(), fields
        return self.model_copy(update=fields)

    @property
    def mtp_layers(self) -> tuple[int, ...]:
        """The MTP layer's number, which follows the others'. Empty if there is no such layer."""
        return (self.num_hidden_layers,) if self.num_nextn_predict_layers else ()

    @property
    def layers(self) -> tuple[int, ...]:
        """Every layer's number, including the MTP layer's."""
        return (*range(self.num_hidden_layers), *self.mtp_layers)

    @property
    def is_sparse(self) -> bool:
        """Whether an indexer picks the rows that a query reads. If not, it reads all of them."""
        return self.index_topk > 0

    @property
    def indexed_layers(self) -> tuple[int, ...]:
        """The layers that have an indexer. The others reuse the nearest earlier one's choice."""
        if not self.is_sparse:
            return ()
        indexed = [i for i in range(self.num_hidden_layers) if self._has_indexer(i)]
        return (*indexed, *self.mtp_layers)

    def _has_indexer(self, layer: int) -> bool:
        kinds = self.indexer_types or self.index_topk_pattern
        if kinds:
            return kinds[layer] in ("full", "F")
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    @property
    def dense_layers(self) -> tuple[int, ...]:
        if self.mlp_layer_types:
            return tuple(i for i, kind in enumerate(self.mlp_layer_types) if kind == "dense")
        return tuple(range(min(self.first_k_dense_replace, self.num_hidden_layers)))

    @property
    def expert_layers(self) -> tuple[int, ...]:
        dense = self.dense_layers
        return tuple(i for i in self.layers if i not in dense)

    def page_layout(self, page_size: int, fp8: bool = False, packed: bool = False) -> PageLayout:
        """`packed` asks for a TPU's layout: packed latent rows, and index keys in whole lanes.

        Only the latent rows are ever FP8, so the index keys choose tokens at full precision.
        """
        latent_width = self.kv_lora_rank + self.qk_rope_head_dim
        latent = Part(LATENT, len(self.layers), latent_width, packed=packed or fp8, fp8=fp8)
        index = Part(INDEX, len(self.indexed_layers), self.index_head_dim)
        parts = (latent, index) if self.is_sparse else (latent,)
        return PageLayout(parts, page_size, self.dtype, whole_lanes=packed)

    def check_mesh(self, data: int, tp: int) -> None:
        widths = {"num_attention_heads": self.num_attention_heads, "vocab_size": self.vocab_size}
        if self.dense_layers:
            widths["intermediate_size"] = self.intermediate_size
        if self.expert_layers:
            widths["the shared experts' width"] = self.moe_intermediate_size * self.n_shared_experts
        for name, width in widths.items():
            if width % tp:
                raise SetupError(f"tp size {tp} does not divide {name}, which is {width}")
        if self.expert_layers and self.n_routed_experts % (data * tp):
            raise SetupError(
                f"a {data} x {tp} mesh does not divide n_routed_experts, "
                f"which is {self.n_routed_experts}"
            )


def _describe(cause: Mapping[str, Any]) -> str:
    """One of pydantic's errors, with the value that caused it."""
    field = ".".join(map(str, cause["loc"]))
    if not field:
        return cause["msg"].removeprefix("Value error, ")
    if cause["type"] == "missing":
        return f"{field} is null"  # An absent field would have taken its default.
    return f"{field} is {reprlib.repr(cause['input'])}: {cause['msg']}"
