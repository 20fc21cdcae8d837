"""Seeded draws of features, in which every two values that can meet do."""

import random
from dataclasses import asdict, dataclass
from itertools import combinations

MIXTURES = ("mixtral", "qwen2_moe", "deepseek_v3", "llama4", "olmoe")
SEEING = ("llama4", "qwen2_5_vl", "idefics3")
DEPLOYED = ("gemma2", "olmoe")
FP8_FORMATS = ("fp8", "fp8_static", "fp8_blocks")
_EITHER = False, True

VALUES = {
    "family": ("llama", "ministral", "qwen2_5_vl", "idefics3", "gemma2", *MIXTURES),
    "format": ("plain", *FP8_FORMATS, "nvfp4", "int4"),
    "dtype": ("float32", "bfloat16"),
    "fp8_activations": _EITHER,
    "fp8_kv": _EITHER,
    "chunk": (7, 24, 128),
    "page": (4, 16),
    "reuse": _EITHER,
    "preemption": _EITHER,
    "drafts": (None, "ngram", "eagle3"),
    "adaptive": _EITHER,
    "grammar": _EITHER,
    "images": _EITHER,
    "expanded": _EITHER,
    "ranks": (None, "tensor", "expert", "attention_dp"),
    "balancing": _EITHER,
    "graphs": _EITHER,
    "overlap": _EITHER,
}
EXACT = {"dtype": ("float32",), "fp8_activations": (False,), "fp8_kv": (False,)}

# A value, and the only values of another feature that it goes with.
NEEDS = [
    (("drafts", "eagle3"), "family", set(VALUES["family"]) - set(DEPLOYED)),
    (("images", True), "family", SEEING),
    (("expanded", True), "family", ("deepseek_v3",)),
    (("ranks", "expert"), "family", MIXTURES),
    (("balancing", True), "family", MIXTURES),
    (("balancing", True), "ranks", ("expert", "attention_dp")),
    (("fp8_activations", True), "format", FP8_FORMATS),
    (("adaptive", True), "drafts", ("ngram", "eagle3")),
]


@dataclass(frozen=True)
class Draw:
    """The defaults are the plain run."""

    family: str
    format: str = "plain"
    dtype: str = "float32"
    fp8_activations: bool = False
    fp8_kv: bool = False
    chunk: int = 128  # tokens in a step
    page: int = 16
    reuse: bool = False
    preemption: bool = False
    drafts: str | None = None
    adaptive: bool = False  # their depth
    grammar: bool = False
    images: bool = False
    expanded: bool = False  # every other chunk of latent attention takes that form
    ranks: str | None = None  # how two share the work
    balancing: bool = False
    graphs: bool = False
    overlap: bool = False

    def __post_init__(self):
        assert can_meet(asdict(self)), self

    def __str__(self):
        words = {name: str(value) for name, value in asdict(self).items() if value}
        words |= {name: name + words[name] for name in ("chunk", "page")}
        return "-".join(name if word == "True" else word for name, word in words.items())

    @property
    def is_exact(self):
        """Whether "the same" means equal tokens."""
        return all(getattr(self, name) in values for name, values in EXACT.items())

    def plain(self):
        """In the same numbers."""
        return Draw(self.family, self.format, self.dtype, self.fp8_activations, self.fp8_kv)

    def unrounded(self):
        return Draw(self.family, self.format)


def can_meet(chosen):
    return all(
        chosen[other] in allowed
        for (name, value), other, allowed in NEEDS
        if other in chosen and chosen.get(name) == value
    )


def pairs_in(chosen):
    return {frozenset(pair) for pair in combinations(chosen.items(), 2)}


def covering(values, seed):
    """Each draw starts from a pair that is still missing, and takes in as many more as it can."""
    chance, draws = random.Random(seed), []
    choices = [(name, value) for name in values for value in values[name]]
    pairs = [(a, b) for a, b in combinations(choices, 2) if a[0] != b[0]]
    chance.shuffle(pairs)
    # Features with many values set the number of draws, so the others ride along with them.
    pairs.sort(key=lambda pair: -len(values[pair[0][0]]) * len(values[pair[1][0]]))
    missing = set(map(frozenset, pairs))
    for pair in pairs:
        if frozenset(pair) in missing and (chosen := _complete(pair, values, missing, chance)):
            missing -= pairs_in(chosen)
            draws.append(Draw(**chosen))
    return draws


def _complete(pair, values, missing, chance):
    """None if the two cannot meet. The family comes first, as it rules out most."""
    chosen = dict(pair)

    def gain(choice):
        return sum(frozenset((choice, other)) in missing for other in chosen.items())

    for name in ("family", *chance.sample(list(values), len(values))):
        if name not in chosen:
            options = chance.sample(values[name], len(values[name]))
            if not (fit := [(name, each) for each in options if can_meet(chosen | {name: each})]):
                return None
            chosen.update([max(fit, key=gain)])
    return chosen
