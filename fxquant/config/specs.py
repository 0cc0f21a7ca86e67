"""Short ways to write the usual specs."""

from __future__ import annotations

from typing import Any

from fxquant.config.dtypes import Dtype, QSchemeType, ScaleType
from fxquant.config.spec import QuantizationSpec


def per_channel(dtype: Dtype, **fields: Any) -> QuantizationSpec:
    return QuantizationSpec(dtype, qscheme=QSchemeType.per_channel, ch_axis=0, **fields)


def per_token(dtype: Dtype, **fields: Any) -> QuantizationSpec:
    return per_channel(dtype, is_dynamic=True, **fields)


def per_group(dtype: Dtype, group_size: Any, **fields: Any) -> QuantizationSpec:
    return QuantizationSpec(dtype, qscheme=QSchemeType.per_group, ch_axis=-1, group_size=group_size, **fields)


def mx(element: Dtype, **fields: Any) -> QuantizationSpec:
    return QuantizationSpec(Dtype.mx, mx_element_dtype=element, **fields)


def nvfp4(**fields: Any) -> QuantizationSpec:
    return per_group(Dtype.fp4, 16, scale_type=ScaleType.fp8_e4m3, **fields)
