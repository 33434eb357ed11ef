"""The schemes of the common formats, and two that have the rest of the form's features."""

from specc.frontend.sources.gguf.blocks import BLOCK_TYPES
from specc.ir.schemes import E2M1, OWN_SCHEMES, WHOLE_ROW, Field, Scheme

GGUF = "Q4_K", "Q6_K", "Q5_K", "Q3_K", "Q2_K", "Q8_0", "IQ4_XS", "MXFP4", "IQ1_S", "Q1_0"
SCHEMES = OWN_SCHEMES | {name: BLOCK_TYPES[name].scheme for name in GGUF}
SCHEMES |= {
    "NVFP4": Scheme(4, (Field("e4m3", 16), Field("f32", WHOLE_ROW, True)), table=E2M1, shift=1),
    "AWQ": Scheme(4, (Field("f16", 128),), Field("u4", 128)),
    "8-bit GPTQ": Scheme(8, (Field("f16", WHOLE_ROW),), Field("u8", WHOLE_ROW)),
    "block FP8": Scheme(8, (Field("f32", 128),), is_float=True),
    "channel int8": Scheme(8, (Field("bf16", WHOLE_ROW),), 128),
    "odd spans": Scheme(
        7, (Field("bf16", 48), Field("f16", WHOLE_ROW, True)), Field("f16", 96), (Field("f32", 32),), shift=2
    ),
    "table less a zero": Scheme(5, (Field("f16", 64),), 3, table=(-128, 127, *range(-91, 92, 14))),
}
