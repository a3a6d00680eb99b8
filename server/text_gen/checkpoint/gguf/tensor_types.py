"""The types of GGUF's tensors. `formats/gguf_blocks.py` knows what is inside their blocks."""

from pathlib import Path
from typing import NamedTuple

from text_gen.errors import Failure


class TensorType(NamedTuple):
    # Floats go by NumPy's names.
    name: str
    # A row is made of blocks of this many values.
    block: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block == 1


# By their number in a file.
TYPES = {
    0: TensorType("float32", 1, 4),
    1: TensorType("float16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("bfloat16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
}
_OTHERS = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 31: "Q4_0_4_4", 32: "Q4_0_4_8"}
_OTHERS |= {33: "Q4_0_8_8", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}


def unsupported_type(path: Path, tensor: str, number: int) -> Failure:
    name = f"the type {_OTHERS[number]}" if number in _OTHERS else f"the unknown type {number}"
    why = f"`{tensor}` has it, and text-gen reads {', '.join(sorted(kind.name for kind in TYPES.values()))}"
    return Failure(f"{path} has tensors of {name}", why, "Download the model in another type, such as Q4_K_M or Q8_0")
