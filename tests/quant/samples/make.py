"""Has a quantizer's own code write its samples. See README.md.

Usage: python make.py PRODUCER
"""

import copy
import importlib
import importlib.util
import json
import sys
import types
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

HERE = Path(__file__).parent
VOCABULARY = 32
TOKENS = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(1))[None, :12]


def tiny_llama(hidden=64, inner=96, kv_heads=2):
    torch.manual_seed(0)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        max_position_embeddings=64,
    )
    model = LlamaForCausalLM(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data.normal_(0, 1.2 * parameter.shape[1] ** -0.5)
        else:
            parameter.data.normal_(1, 0.3)
        parameter.data = parameter.data.half().float()
    return model


def linears(model, head=False):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and (head or name != "lm_head")
    }


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_expected(folder, model):
    expected = {"input_ids": TOKENS, "logits_weight_only": model(TOKENS).logits}
    save_file(expected, folder / "expected.safetensors")


def write(name, model, packed, *, embedded=None, files=None):
    """`model` holds the weights as the producer decodes `packed`, which is by module."""
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    write_expected(folder, model)
    tensors = {key: each.half() for key, each in model.state_dict().items()}
    for module, stored in packed.items():
        del tensors[f"{module}.weight"]
        tensors |= {f"{module}.{role}": each.contiguous() for role, each in stored.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", model.config.to_diff_dict() | (embedded or {}))
    for file, content in (files or {}).items():
        write_json(folder / file, content)


def skip_init(package, *subpackages):
    """Import modules from a package whose __init__.py needs a GPU's libraries."""
    (root,) = importlib.util.find_spec(package).submodule_search_locations
    for parts in [(), *(each.split(".") for each in subpackages)]:
        module = types.ModuleType(".".join([package, *parts]))
        module.__path__ = [str(Path(root, *parts))]
        sys.modules[module.__name__] = module


def awq():
    skip_init("awq")
    sys.modules["awq.utils.calib_data"] = mock.Mock()
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, packed = tiny_llama(), {}
    options = types.SimpleNamespace(group_size=32, zero_point=True, w_bit=4)
    for name, linear in linears(model).items():
        if "k_proj" in name:
            continue
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, linear.weight.data)
        linear.weight.data = rounded
        layer = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
        packed[name] = layer.state_dict()
        decoded = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
        linear.weight.data = decoded.T
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    config |= {"version": "gemm", "modules_to_not_convert": ["k_proj"]}
    write("awq", model, packed, embedded={"quantization_config": config})


def auto_gptq():
    skip_init("auto_gptq", "nn_modules", "modeling")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    for sample, group, desc_act, sym in [
        ("autogptq-desc-act", 32, True, False),
        ("autogptq-rows", -1, False, True),
    ]:
        model, packed = tiny_llama(), {}
        for name, linear in linears(model).items():
            outputs, inputs = linear.weight.shape
            search = GPTQ(linear)
            search.quantizer.configure(4, perchannel=True, sym=sym, mse=False)
            # v_proj gets an order of its own, so that it cannot be fused with q_proj and k_proj.
            torch.manual_seed("v_proj" in name)
            search.add_batch(torch.randn(1, 256, inputs), None)
            with mock.patch("torch.cuda.synchronize"):
                scales, zeros, groups = search.fasterquant(group_size=group, actorder=desc_act)
            layer = QuantLinear(4, group, inputs, outputs, bias=True)  # as `make_quant` has it
            layer.pack(copy.deepcopy(linear).half(), scales, zeros, groups)
            packed[name] = layer.state_dict()
            linear.weight.data = layer.float()(torch.eye(inputs)).T
        config = {"bits": 4, "group_size": group, "damp_percent": 0.01, "desc_act": desc_act}
        config |= {"static_groups": False, "sym": sym, "true_sequential": True}
        write(sample, model, packed, files={"quantize_config.json": config})


def gptqmodel():
    skip_init("gptqmodel", "models")
    sys.modules["datasets"] = mock.MagicMock(__spec__=mock.Mock())
    from gptqmodel.nn_modules.qlinear.torch import TorchQuantLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for sample, layout in [("gptqmodel-v1", "gptq"), ("gptqmodel-v2", "gptq_v2")]:
        config = QuantizeConfig(group_size=32, sym=False, desc_act=False, format=layout)
        config.lm_head = True
        config.dynamic = {r"-:.*\.o_proj": {}, r"+:.*\.(up|down)_proj": {"group_size": 64}}
        config.meta_set_versionable("quantizer", ["gptqmodel:2.2.0"])
        model, packed = tiny_llama(), {}
        for name, linear in linears(model, head=True).items():
            if config.dynamic_get(name) is False:
                continue
            group = config.dynamic_get(name, "group_size", config.group_size)
            weight = linear.weight.data
            weight[3].abs_()  # a zero point of 0, which version 1 cannot store in a nibble
            outputs, inputs = weight.shape
            quantizer, scales, zeros = Quantizer(config, name=name), [], []
            quantizer.configure(perchannel=True)
            for columns in weight.split(group, dim=1):
                quantizer.find_params(columns, weight=True)
                columns.copy_(quantizer.quantize(columns))
                scales.append(quantizer.scale)
                zeros.append(quantizer.zero)
            layer = TorchQuantLinear(4, group, False, False, inputs, outputs)
            layer.pack(linear, torch.cat(scales, dim=1), torch.cat(zeros, dim=1))
            exact = copy.deepcopy(layer).float()
            with mock.patch.object(TorchQuantLinear, "optimize"):
                exact.post_init()
            linear.weight.data = exact.dequantize_weight().T
            if layout == "gptq":
                convert_gptq_v2_to_v1_format_module(layer, config)
            packed[name] = layer.state_dict()
        write(sample, model, packed, embedded={"quantization_config": config.to_dict()})


def compressed_tensors():
    """With the current release: a model goes through its compressor and back."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    int4 = {"num_bits": 4, "type": "int"}
    fp8 = {"num_bits": 8, "type": "float"}
    by_32 = {"strategy": "group", "group_size": 32}
    mxfp4 = {"num_bits": 4, "type": "float", "scale_dtype": torch.uint8} | by_32
    samples = {
        "ct-asymmetric": [{"targets": ["Linear"], "weights": int4 | by_32 | {"symmetric": False}}],
        "ct-mxfp4": [{"targets": ["Linear"], "weights": mxfp4}],
        "ct-mixed": [
            {"targets": ["Linear"], "weights": int4 | {"strategy": "channel"}},
            {"targets": ["re:.*self_attn"], "weights": fp8 | by_32},
            {"targets": ["model.layers.0.self_attn.v_proj"], "weights": int4 | by_32},
            {"targets": ["re:.*up_proj$"], "weights": fp8 | {"strategy": "channel"}},
        ],
    }
    for sample, groups in samples.items():
        model = tiny_llama()
        plain = copy.deepcopy(model)
        config = QuantizationConfig(
            config_groups={f"group_{index}": each for index, each in enumerate(groups)},
            ignore=[] if sample == "ct-mixed" else ["lm_head"],
        )
        apply_quantization_config(model, config)
        layers = linears(model, head=not config.ignore)
        for linear in layers.values():
            numbers = linear.quantization_scheme.weights
            blocks = linear.weight.unflatten(1, (linear.weight_scale.shape[1], -1))
            scales, zeros = calculate_qparams(blocks.amin(dim=2), blocks.amax(dim=2), numbers)
            linear.weight_scale.copy_(scales)
            linear.weight_zero_point.copy_(zeros)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        packed = {name: copy.deepcopy(each.state_dict()) for name, each in layers.items()}
        saver = copy.deepcopy(compressor)
        compressor.decompress_model(model)
        for name, linear in layers.items():
            plain.get_submodule(name).weight.data = linear.weight.data.float()
        write(sample, plain, packed)
        saver.update_config(HERE / sample)


def old_compressed_tensors():
    """With a release that still has activation order, and does not pack zero points."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams

    numbers = QuantizationArgs(num_bits=4, group_size=32, symmetric=False, actorder="group")
    model, packed = tiny_llama(), {}
    for name, linear in linears(model).items():
        torch.manual_seed(0)
        order = torch.randperm(linear.in_features)
        blocks = linear.weight[:, order].unflatten(1, (-1, 32))
        scales, zeros = calculate_qparams(blocks.amin(dim=2), blocks.amax(dim=2), numbers)
        groups = (order.argsort() // 32).int()
        compressor = PackedQuantizationCompressor()
        packed[name] = compressor.compress_weight(linear.weight, scales, numbers, zeros, groups)
        packed[name] |= {"weight_scale": scales, "weight_zero_point": zeros, "weight_g_idx": groups}
        linear.weight.data = compressor.decompress_weight(packed[name], numbers)
    config = QuantizationConfig(
        config_groups={"group_0": {"targets": ["Linear"], "weights": numbers}},
        ignore=["lm_head"],
        format="pack-quantized",
        quantization_status="compressed",
    )
    write("ct-actorder", model, packed, embedded={"compression_config": config.model_dump()})


def decode_with_modelopt(stored, name, shape):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization import qtensor

    codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
    if codes.dtype == torch.uint8:
        if version("nvidia-modelopt").startswith("0.23"):  # which cannot multiply E4M3
            scale = scale.float()
        return qtensor.NVFP4QTensor(shape, torch.float32, codes).dequantize(
            torch.float32,
            scale=scale,
            double_scale=stored[f"{name}.weight_scale_2"],
            block_sizes={-1: 16},
        )
    if scale.dim() == 4:
        return qtensor.FP8QTensor(shape, torch.float32, codes).dequantize(
            scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128}
        )
    return from_quantized_weight(codes, scale.view(-1, 1), "fp8", torch.float32)


def export_with_modelopt(sample, recipe, model):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint, unified_export_hf
    from modelopt.torch.quantization.nn.modules import tensor_quantizer

    def as_it_is(tensor, *_, **__):
        return tensor

    folder, simulation = HERE / sample, copy.deepcopy(model)
    # ModelOpt simulates FP8 and NVFP4 with CUDA, so calibration goes without that rounding.
    with mock.patch.multiple(tensor_quantizer, dynamic_block_quant=as_it_is, scaled_e4m3=as_it_is):
        mtq.quantize(model, recipe, lambda each: each(torch.randint(VOCABULARY, (8, 32))))
        unified_export_hf.requantize_resmooth_fused_llm_layers(model)
        # For INT4, which it has no decoder for, and for layers that stay as they are.
        weights = {name: it.weight_quantizer(it.weight) for name, it in linears(model).items()}
        with mock.patch.object(unified_export_hf, "requantize_resmooth_fused_llm_layers"):
            export_hf_checkpoint(model, dtype=torch.float32, export_dir=folder)
    for unused in ("generation_config.json", "modelopt_state.pth"):
        (folder / unused).unlink(missing_ok=True)

    stored = load_file(folder / "model.safetensors")
    simulation.load_state_dict({k: v for k, v in stored.items() if "norm" in k}, strict=False)
    for name, linear in linears(simulation).items():
        if f"{name}.weight_scale" in stored and "int4" not in sample:
            weights[name] = decode_with_modelopt(stored, name, linear.weight.shape)
        linear.weight.data = weights[name] * stored.get(f"{name}.pre_quant_scale", 1)
    write_expected(folder, simulation)


def modelopt():
    import modelopt.torch.quantization as mtq

    int4 = copy.deepcopy(mtq.INT4_AWQ_CFG)
    mixed = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    int4["quant_cfg"].insert(
        next(i for i, e in enumerate(int4["quant_cfg"]) if "block_sizes" in str(e)) + 1,
        {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": 4, "block_sizes": {-1: 32}}},
    )
    mixed["quant_cfg"] += [
        {"quantizer_name": "*self_attn.*_proj.[wi]*", "cfg": {"num_bits": (4, 3), "axis": None}},
        {"quantizer_name": "*o_proj*", "enable": False},
    ]
    export_with_modelopt("modelopt-mixed", mixed, tiny_llama())
    export_with_modelopt("modelopt-int4-awq", int4, tiny_llama())
    export_with_modelopt("modelopt-nvfp4-awq", mtq.NVFP4_AWQ_LITE_CFG, tiny_llama())
    export_with_modelopt("modelopt-w4a16-nvfp4", mtq.W4A16_NVFP4_CFG, tiny_llama())
    export_with_modelopt("modelopt-fp8-rows", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, tiny_llama())
    blocks = mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG
    export_with_modelopt("modelopt-fp8-blocks", blocks, tiny_llama(64, 160))


def old_modelopt():
    # These releases import parts of torch's ONNX exporter that have since moved.
    sys.modules["modelopt.torch.quantization.export_onnx"] = mock.Mock()
    sys.modules["torch.onnx._globals"] = mock.Mock(GLOBALS=mock.Mock(in_onnx_export=False))
    import modelopt.torch.quantization as mtq

    release = ".".join(version("nvidia-modelopt").split(".")[:2])
    fp8 = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    cache = "*_proj.output_quantizer" if release == "0.23" else "*[kv]_bmm_quantizer"
    fp8["quant_cfg"][cache] = {"num_bits": (4, 3), "axis": None, "enable": True}
    export_with_modelopt(f"modelopt-{release}-fp8", fp8, tiny_llama())
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        export_with_modelopt(f"modelopt-{release}-nvfp4", mtq.NVFP4_DEFAULT_CFG, tiny_llama())


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]]()
