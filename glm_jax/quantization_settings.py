"""Reads `quantization_config` as transformers, ModelOpt and compressed-tensors write it."""

import re
import reprlib
from collections import defaultdict
from typing import Any, NamedTuple, NoReturn

from glm_jax.errors import SetupError
from glm_jax.quantization import (
    EVERY_MATRIX,
    FP8_BY_ROW,
    NVFP4,
    NVFP4_GROUP,
    REGEX,
    UNQUANTIZED,
    Format,
    Quantization,
    Scheme,
    fp8_by_block,
)

DEFAULT_FP8_BLOCK = (128, 128)
MODELOPT_METHODS = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed")
# By `quant_algo`. Those of one format differ only in their activations, or in how many scales.
MODELOPT_FORMATS = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": FP8_BY_ROW,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_ROW,
}
type Section = dict[str, Any]


class Settings(NamedTuple):
    quantization: Quantization = UNQUANTIZED
    activation_scheme: str | None = None  # "dynamic" allows FP8 activations.


def read_settings(section: Section) -> Settings:
    """Raises `SetupError` for a quantization that is not served."""
    if not section:
        return Settings()
    method = section.get("quant_method")
    if method == "fp8" or (method is None and section.get("weight_block_size")):
        return _transformers_fp8(section)
    if method == "compressed-tensors":
        return _compressed_tensors(section)
    is_modelopts_file = method is None and ("quantization" in section or "quant_algo" in section)
    if method in MODELOPT_METHODS or is_modelopts_file:
        return _modelopt(_object(section, "quantization") or section)
    if method is None:
        _refuse(f"quantization_config is {str(section)[:200]}")
    _refuse(f"quantization_config.quant_method is {method!r}")


def _transformers_fp8(section: Section) -> Settings:
    block = section.get("weight_block_size", DEFAULT_FP8_BLOCK)
    format = FP8_BY_ROW if block is None else _block_format("weight_block_size", block)
    ignore = _patterns(section, "modules_to_not_convert")
    return Settings(Quantization((Scheme(format),), ignore), section.get("activation_scheme"))


def _modelopt(section: Section) -> Settings:
    algorithm = section.get("quant_algo")
    if algorithm is None and not section.get("config_groups"):
        return Settings()  # Only the cache was quantized.
    if algorithm == "MIXED_PRECISION":
        schemes = _modelopt_mixture(_object(section, "quantized_layers"))
    else:
        schemes = (Scheme(_modelopt_format(section, "ModelOpt's")),)
    ignore = _patterns(section, "ignore") + _patterns(section, "exclude_modules")
    return Settings(Quantization(schemes, ignore))


def _modelopt_mixture(modules: Section) -> tuple[Scheme, ...]:
    """`modules` has the settings of each one that is quantized."""
    if not modules:
        _refuse("ModelOpt's quant_algo is 'MIXED_PRECISION', with no quantized_layers")
    targets = defaultdict[Format, list[str]](list)
    for name in modules:
        format = _modelopt_format(_object(modules, name), f"for {name!r}, ModelOpt's")
        targets[format].append(name)
    return tuple(Scheme(format, tuple(names)) for format, names in targets.items())


def _modelopt_format(section: Section, whose: str) -> Format:
    algorithm = section.get("quant_algo")
    format = MODELOPT_FORMATS.get(str(algorithm))
    if format is None:
        _refuse(f"{whose} quant_algo is {algorithm!r}")
    if format == NVFP4 and section.get("group_size", NVFP4_GROUP) != NVFP4_GROUP:
        _refuse(f"{whose} group_size is {section['group_size']!r}, and NVFP4's {NVFP4_GROUP}")
    return format


def _compressed_tensors(section: Section) -> Settings:
    if _object(section, "transform_config"):
        _refuse("compressed-tensors' transform_config is set")
    sparsity = _object(section, "sparsity_config").get("format", "dense")
    if sparsity != "dense":
        _refuse(f"compressed-tensors' sparsity_config.format is {sparsity!r}")

    groups = _object(section, "config_groups")
    schemes = []
    dynamic_by_block = []  # For each scheme of FP8 by block.
    for name in groups:
        group = _object(groups, name)
        weights = _object(group, "weights")
        if not weights:
            continue
        format = _weights_format(name, weights, group.get("format") or section.get("format"))
        schemes.append(Scheme(format, _patterns(group, "targets") or (EVERY_MATRIX,)))
        if format.block:
            dynamic_by_block.append(_object(group, "input_activations").get("dynamic") is True)

    blocks = {scheme.format.block for scheme in schemes if scheme.format.block}
    if len(blocks) > 1:
        raise SetupError(f"config_groups has FP8 blocks of several sizes: {sorted(blocks)}")
    is_dynamic = bool(dynamic_by_block) and all(dynamic_by_block)
    quantization = Quantization(tuple(schemes), _patterns(section, "ignore"))
    return Settings(quantization, "dynamic" if is_dynamic else None)


def _weights_format(group: str, weights: Section, storage: str | None) -> Format:
    """`storage` is compressed-tensors' name for the layout of the group's tensors."""
    number_type = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    group_size = weights.get("group_size")
    block = weights.get("block_structure")
    strategy = weights.get("strategy")
    if strategy is None and not group_size:
        strategy = "tensor"
    is_symmetric = weights.get("symmetric", True)

    if is_symmetric and number_type == "float4" and group_size == NVFP4_GROUP:
        return NVFP4
    if is_symmetric and number_type == "float8" and strategy in ("channel", "tensor"):
        return FP8_BY_ROW
    if is_symmetric and number_type == "float8" and strategy == "block":
        return _block_format("block_structure", block)
    symmetry = "" if is_symmetric else "asymmetric "
    _refuse(
        f"compressed-tensors' {group!r} has {symmetry}{number_type} weights "
        f"(format {storage!r}, strategy {strategy!r}, group_size {group_size!r})"
    )


def _block_format(name: str, block: Any) -> Format:
    match block:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return fp8_by_block(rows, columns)
    raise SetupError(f"{name} is {reprlib.repr(block)}; it must be two positive integers")


def _patterns(section: Section, name: str) -> tuple[str, ...]:
    patterns = section.get(name) or []
    if not isinstance(patterns, list) or not all(isinstance(item, str) for item in patterns):
        raise SetupError(f"{name} is {reprlib.repr(patterns)}; it must be a list of modules")
    for pattern in patterns:
        if pattern.startswith(REGEX):
            try:
                re.compile(pattern.removeprefix(REGEX))
            except re.error as error:
                raise SetupError(f"{name} has the invalid pattern {pattern!r}: {error}") from error
    return tuple(patterns)


def _object(section: Section, name: str) -> Section:
    value = section.get(name) or {}
    if not isinstance(value, dict):
        raise SetupError(
            f"quantization_config has {name!r}: {reprlib.repr(value)}; it must be an object"
        )
    return value


def _refuse(cause: str) -> NoReturn:
    raise SetupError(
        f"{cause}; only unquantized weights, FP8 and NVFP4 are served, "
        "as transformers, ModelOpt or compressed-tensors stores them"
    )
