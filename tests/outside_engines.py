"""Engines that we did not write, for models that we have no converter for."""

import io
import json
import warnings

import gguf
import onnx
import onnxruntime
import torch
from torch import nn
from zoo import first


class _Tapped(nn.Module):
    def __init__(self, module, names, keywords, settings):
        super().__init__()
        self.module, self.names, self.keywords, self.settings = module, names, keywords, settings

    def forward(self, *tensors):
        taps = {}
        hooks = [
            self.module.get_submodule(name).register_forward_hook(
                lambda _, __, y, name=name: taps.update({name: first(y)})
            )
            for name in self.names
        ]
        result = self.module(**dict(zip(self.keywords, tensors, strict=True)), **self.settings)
        for hook in hooks:
            hook.remove()
        return (*(taps[name] for name in self.names), first(result))


def exported(module, inputs, names):
    """An ONNX graph whose outputs are the modules `names`, and `output`."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    settings = {name: value for name, value in inputs.items() if name not in tensors}
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Tapped(module, names, list(tensors), settings).eval(),
            tuple(tensors.values()),
            file,
            input_names=list(tensors),
            output_names=[*names, "output"],
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def on_onnx_runtime(graph, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    values = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    return {each.name: value for each, value in zip(session.get_outputs(), values, strict=True)}


def gpt2_for_llama_cpp(model, tokenizer, path, type="f32"):
    config, writer = model.config, gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    pieces = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(pieces["vocab"], key=pieces["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in pieces["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names, kind = (
        gguf.TensorNameMap(gguf.MODEL_ARCH.GPT2, config.n_layer),
        gguf.GGMLQuantizationType[type.upper()],
    )
    for name, tensor in model.named_parameters():
        value = (tensor.T if ".h." in name and tensor.ndim == 2 else tensor).detach().contiguous().numpy()
        name = names.get_name(name, (".weight", ".bias"))
        if value.ndim == 2 and "position" not in name:
            writer.add_tensor(name, gguf.quantize(value, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, value)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    return path
