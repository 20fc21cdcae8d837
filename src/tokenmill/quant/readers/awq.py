"""AutoAWQ: config.json, or the quant_config.json of its first releases."""

import re

from tokenmill.quant.description import Quantization
from tokenmill.quant.modules import EVERY_MODULE, OUTPUT_LAYER
from tokenmill.quant.readers.section import Section
from tokenmill.quant.schemes.int4 import AwqScheme


def read_awq(config: Section) -> Quantization:
    config.choice(config.first_of("bits", "w_bit"), [4])
    config.choice(config.first_of("version", "format"), ["gemm"], "gemm")
    if str(config.get("backend")).lower() == "llm-awq":
        raise config.unsupported("backend", "it packs weights in another order")
    scheme = AwqScheme(
        config.int4_group(config.first_of("group_size", "q_group_size"), 128),
        symmetric=not config.switch("zero_point", default=True),
    )
    excluded = config.modules("modules_to_not_convert", _anywhere)
    return Quantization(((EVERY_MODULE, scheme),), excluded | OUTPUT_LAYER)


def _anywhere(entry: str) -> str:
    """It must end where a word of the name does: "gate" means routers, and not `gate_proj`."""
    return rf".*{re.escape(entry)}(?:$|(?=\.)|(?<=[._]))"
