"""Each rank's part of a layer, built in one process: what it reads, and what the shares add to."""

import logging

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.checkpoints import SAMPLES, quantization_of, tensors_of
from tests.support.marks import slow
from tests.support.numerics import ROUNDING, relative_error
from tests.support.split import Pretended, build_on, pretended
from tests.support.stored_modules import GROUP, fp8_block_module, gptq_module
from tests.support.tiny_models import write_tiny_model
from tokenmill.checkpoint.config import load_config
from tokenmill.checkpoint.reader import CheckpointReader, RandomReader
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.errors import ModelError
from tokenmill.kernels.experts.groups import group_pairs
from tokenmill.kernels.launch import hardware
from tokenmill.layers.linear import Linear
from tokenmill.layers.stored_experts import find_experts
from tokenmill.layers.weights import Weights
from tokenmill.models.llama import MLP
from tokenmill.parallel.ranks import ALONE
from tokenmill.quant.description import Quantization
from tokenmill.quant.experts.stacking import load_experts
from tokenmill.quant.loading import StoredLinear
from tokenmill.quant.modules import EVERY_MODULE
from tokenmill.quant.schemes.fp8 import Fp8Scheme
from tokenmill.quant.schemes.int4 import GptqScheme

CPU = torch.device("cpu")
EXPERTS = 2
BLOCKS = Fp8Scheme((128, 128), 128, ("weight_scale_inv",))
ORDERED = GptqScheme(GROUP, symmetric=False, reordered=True)
OWN_SAMPLES = sorted(path.parent.name for path in SAMPLES.glob("*/config.json"))


def reader_of(files, device=CPU, dtype=torch.float32):
    return CheckpointReader(files, torch.device(device), dtype, lambda _: None)


class StoredBlock:
    """A few experts in a file. The first also serves as a dense MLP."""

    def __init__(self, folder, scheme, make_module, sizes, device, dtype):
        self.folder, self.scheme = folder, scheme
        self.sizes = hidden, inner = sizes
        self.device, self.dtype = device, dtype
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        stored, self.matrices = {}, []
        for expert in range(EXPERTS):
            modules = {part: make_module(*shape) for part, shape in shapes.items()}
            self.matrices.append([matrix.to(device) for _, matrix in modules.values()])
            for part, (tensors, _) in modules.items():
                stored |= {f"experts.{expert}.{part}_proj.{k}": v for k, v in tensors.items()}
        save_file(stored, folder / "model.safetensors")

    def exact(self, x, expert):
        gate, up, down = self.matrices[expert]
        return (F.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T

    def weights(self, files, ranks, activations=True):
        quantization = Quantization(((EVERY_MODULE, self.scheme),), activations=activations)
        return Weights(reader_of(files, self.device, self.dtype), quantization, ranks=ranks)

    def dense(self, weights, x):
        """The share, and how its layers are held."""
        mlp = MLP(weights.at("experts.0"), *self.sizes)
        return mlp(x, None), [(each.weight, each.remark) for each in mlp.children()]

    def sparse(self, weights, x):
        """Likewise. Every token goes to each expert."""
        stored = find_experts(weights, EXPERTS, *self.sizes)
        parts = [each.gate_up for each in stored], [each.down for each in stored]
        (gate_up, _), (down, _) = held = [load_experts(each, x.device) for each in parts]
        slots = torch.arange(EXPERTS, dtype=torch.int32, device=x.device).repeat(len(x), 1)
        groups = group_pairs(slots, EXPERTS)
        return down.multiply(gate_up.multiply_swiglu(x, groups, down.wanted_input), groups), held

    @torch.inference_mode()
    def run(self, kind, x, count, activations=True):
        """The error of the sum of all shares, and every weight. None may come with a remark."""
        with TensorFiles(self.folder) as files:
            places = [self.weights(files, ranks, activations) for ranks in pretended(count)]
            shares, held = zip(*(getattr(self, kind)(each, x) for each in places), strict=True)
        experts = range(EXPERTS if kind == "sparse" else 1)
        want = torch.stack([self.exact(x, expert) for expert in experts], dim=1).flatten(0, 1)
        weights, remarks = zip(*(pair for own in held for pair in own), strict=True)
        assert not any(remarks)
        return relative_error(sum(share.double() for share in shares), want), weights


MORE_TOKENS = [slow(tokens) for tokens in (40, 150)]


@pytest.mark.parametrize("tokens", [3, *MORE_TOKENS])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_blocks_of_128_in_shares_of_192(kind, tokens, tmp_path, kernel_device):
    """Q9"""
    block = StoredBlock(
        tmp_path, BLOCKS, fp8_block_module, (256, 768), kernel_device, torch.float32
    )
    error, weights = block.run(kind, torch.randn(tokens, 256).to(kernel_device), 4, False)
    assert error < ROUNDING[torch.float32]
    assert {each.format for each in weights} == {"fp8"}


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [3, 40, 150])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_shares_of_192_keep_fp8_activations(kind, tokens, tmp_path, kernel_device):
    """Q9: a share's groups of activations are others than one rank's, but no wider."""
    dtype = torch.bfloat16 if kernel_device == "cuda" else torch.float16
    block = StoredBlock(tmp_path, BLOCKS, fp8_block_module, (256, 768), kernel_device, dtype)
    x = torch.randn(tokens, 256).to(kernel_device, dtype)
    (alone, _), (split, weights) = (block.run(kind, x, count) for count in (1, 4))
    assert split < 1.3 * alone < 0.1
    if hardware(x.device).has_fp8:
        assert all(each.wanted_input.group == 128 for each in weights)
        assert not any("decoded" in each.describe() for each in weights)


@pytest.mark.parametrize("tokens", [3, *MORE_TOKENS])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_gate_and_up_follow_the_activation_order_of_down(kind, tokens, tmp_path, kernel_device):
    """Shares of 48 also halve the groups."""
    orders = iter([0, 0, 1, 2, 2, 3])

    def make_module(*shape):
        return gptq_module(*shape, zeros=True, order=next(orders))

    block = StoredBlock(tmp_path, ORDERED, make_module, (64, 96), kernel_device, torch.float16)
    error, weights = block.run(kind, torch.randn(tokens, 64).half().to(kernel_device), 2)
    assert error < 2 * ROUNDING[torch.float16]  # of two layers
    assert {each.format for each in weights} == {"int4"}


@torch.inference_mode()
def test_a_last_layer_in_activation_order_gathers_its_input(tmp_path, kernel_device):
    tensors, matrix = gptq_module(32, 128, zeros=True, order=1)
    save_file({f"o.{role}": each for role, each in tensors.items()}, tmp_path / "model.safetensors")
    x, total = torch.randn(3, 128).half().to(kernel_device), 0
    with TensorFiles(tmp_path) as files:
        reader = reader_of(files, kernel_device, torch.float16)
        for ranks in pretended(4):
            ranks.gather = lambda own: torch.stack(x.chunk(4, dim=1))
            weights = Weights(reader, Quantization(((EVERY_MODULE, ORDERED),)), ranks=ranks)
            layer = Linear.load_last(weights, 128, "o", 32)
            assert layer.weight.shape == (32, 32) and "gathered" in layer.remark
            total += layer(x[:, ranks.part(128)]).double()
    assert relative_error(total, x.cpu().double() @ matrix.T) < ROUNDING[torch.float16]


@pytest.mark.parametrize("name", OWN_SAMPLES)
def test_any_cut_of_any_producers_layer_decodes_to_that_of_the_whole(name, device):
    inner = load_config(SAMPLES / name, overrides=None, trust_remote_code=False).intermediate_size
    module = "model.layers.0.mlp.down_proj"
    with TensorFiles(SAMPLES / name) as files:
        where = reader_of(files, device), quantization_of(SAMPLES / name), {module: 64}, inner
        whole = StoredLinear(*where).decode()
        for rows in (slice(16, 32), slice(5, 59), torch.tensor([63, 9, 9, 40])):
            assert StoredLinear(*where, rows={module: rows}).decode().equal(whole[rows])
        for width in (16, 32, 48):
            for run in (slice(start, start + width) for start in range(0, 96, width)):
                stored = StoredLinear(*where, columns=run)
                inputs = stored.scattered_inputs()
                assert stored.decode().equal(whole[:, run if inputs is None else inputs])


def test_a_cut_that_only_the_tensors_rule_out_is_refused():
    module, folder = "model.layers.0.mlp.down_proj", SAMPLES / "modelopt-0.31-nvfp4"
    with (
        TensorFiles(folder) as files,
        pytest.raises(ModelError, match=r"down_proj .* of 16 inputs"),
    ):
        where = reader_of(files), quantization_of(folder), {module: 64}, 96
        StoredLinear(*where, columns=slice(24)).load()


class Touches(TorchDispatchMode):
    """Marks the bytes of the checkpoint's matrices that any operation reads."""

    def __init__(self, files):
        super().__init__()
        tensors = {name: files.read(name) for name in files.names if len(files.shape(name)) > 1}
        self._starts = {name: each.data_ptr() for name, each in tensors.items()}
        self.marks = {n: torch.zeros(each.nbytes, dtype=torch.bool) for n, each in tensors.items()}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_view = function.is_view or function.overloadpacket is torch.ops.aten.set_
        if function.overloadpacket is torch.ops.aten.to:  # which may be one, or a copy
            is_view = result.data_ptr() == args[0].data_ptr()
        if not is_view:
            for each in tree_leaves(args):
                # safetensors itself looks at the first byte of each tensor.
                if isinstance(each, torch.Tensor) and not each.is_mkldnn and each.numel() > 1:
                    self._mark(each)
        return result

    def _mark(self, tensor):
        for name, marks in self.marks.items():
            if 0 <= (offset := tensor.data_ptr() - self._starts[name]) < len(marks):
                strides = [step * tensor.itemsize for step in tensor.stride()]
                marks.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), offset).fill_(1)


def assert_reads_a_share(folder, count, monkeypatch, roles=("weight",)):
    """Of each split layer, ranks read equal parts that have nothing in common."""
    by_rank = []
    with TensorFiles(folder) as files:
        monkeypatch.setattr(files, "close", lambda: None)
        monkeypatch.setattr("tokenmill.models.factory.TensorFiles", lambda _: files)
        for ranks in pretended(count):
            with Touches(files) as touches:
                build_on(ranks, folder)
            by_rank.append(touches.marks)
        monkeypatch.undo()
    split = [n for n in by_rank[0] if n.endswith(roles) and "router" not in n and ".gate." not in n]
    assert len(split) >= 9
    for name in split:
        marks = torch.stack([each[name] for each in by_rank]).int()
        assert marks.sum(dim=0).eq(1).all(), name
        assert marks.sum(dim=1).eq(marks.shape[1] // count).all(), name


@pytest.mark.parametrize("family", ["qwen3", "granitemoe"], ids=["dense", "stacked experts"])
def test_a_rank_touches_only_its_slice(family, tmp_path, monkeypatch):
    folder = write_tiny_model(tmp_path, family, num_key_value_heads=4)
    assert_reads_a_share(folder, 4, monkeypatch)


@pytest.mark.parametrize(
    "name, roles",
    [
        ("hf-qwen3moe-fp8-finegrained", ("weight",)),
        ("modelopt-llama-nvfp4", ("weight", "weight_scale")),
        ("ct-llama-nvfp4", ("weight", "weight_packed", "weight_scale")),
    ],
)
def test_a_rank_touches_only_its_slice_of_codes(checkpoints, name, roles, monkeypatch):
    assert_reads_a_share(checkpoints / name, 2, monkeypatch, roles)


@pytest.mark.parametrize("name", ["autogptq-rows", "awq", "ct-asymmetric", "modelopt-int4-awq"])
def test_int4_is_cut_before_it_is_unpacked(name):
    """A share of the columns takes whole groups of 32."""
    with TensorFiles(SAMPLES / name) as files:
        place = reader_of(files), quantization_of(SAMPLES / name)
        up, down = (f"model.layers.0.mlp.{part}_proj" for part in ("up", "down"))
        with Touches(files) as touches:
            StoredLinear(*place, {up: 96}, 64, rows={up: slice(32, 64)}).load()
            StoredLinear(*place, {down: 64}, 96, columns=slice(32, 64)).load()
    codes = [m for n, m in touches.marks.items() if m.any() and len(m) == 96 * 64 // 2]
    assert [int(each.sum()) for each in codes] == [32 * 64 // 2] * 2


def test_a_rank_caches_only_its_heads_and_pads_its_vocabulary(tmp_path):
    folder = write_tiny_model(tmp_path, vocab_size=49155, tie_word_embeddings=True)
    model = build_on(Pretended(3, 4), folder)
    assert {(spec.heads.query, spec.heads.kv) for spec in model.cache_specs} == {(1, 1)}
    assert model.lm_head.weight.shape == model.embed_tokens.weight.shape == (12304, 64)
    assert build_on(ALONE, folder).lm_head.weight.shape == (49155, 64)


@pytest.mark.parametrize(
    "name, inner, words",
    [
        ("hf-qwen3-fp8-finegrained", 576, "shares of 144 columns cut its blocks too finely"),
        ("ct-llama-fp8-dynamic", 96, "share of 256x24 is not in the multiples of 16"),
    ],
)
def test_a_cut_that_costs_speed_brings_a_warning(checkpoints, name, inner, words, caplog):
    settings = {"load_format": "dummy", "hf_overrides": {"intermediate_size": inner}}
    with caplog.at_level(logging.WARNING, "tokenmill"):
        build_on(ALONE, checkpoints / name, **settings)
        assert not caplog.text
        build_on(Pretended(0, 4), checkpoints / name, **settings)
    assert words in caplog.text


def test_random_tensors_depend_on_their_name_and_the_seed_alone():
    first, second, other = (RandomReader(CPU, torch.float32, seed) for seed in (0, 0, 1))
    a, b = first.read("a.weight", (8, 8)), first.read("b.weight", (8, 8))
    assert second.read("b.weight", (8, 8)).equal(b) and not a.equal(b)
    assert not other.read("b.weight", (8, 8)).equal(b)


@pytest.mark.parametrize(
    "family, block", [("qwen3_moe", "mlp"), ("granitemoe", "block_sparse_moe")]
)
def test_experts_that_are_passed_over_count_as_read(family, block, tmp_path):
    folder, prefix = write_tiny_model(tmp_path, family), f"model.layers.0.{block}"
    with TensorFiles(folder) as files:
        reader = reader_of(files)
        for name in tensors_of(folder):
            if not name.startswith(prefix) or "router" in name or ".gate." in name:
                reader.pass_over(name)
        experts = find_experts(Weights(reader, Quantization(), prefix), 6, 64, 48)
        for expert in experts:
            expert.gate_up.pass_over()
        with pytest.raises(ModelError, match=r"down_proj|output_linear"):
            reader.check_all_read()
        for expert in experts:
            expert.down.pass_over()
        reader.check_all_read()
