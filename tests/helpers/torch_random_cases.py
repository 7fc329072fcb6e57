"""A call of every overload of PyTorch's random operators, for `override_random_ops`."""

import torch

aten = torch.ops.aten

# Tagged `nondeterministic_seeded`, but they draw nothing, or exist only on other backends.
NON_SAMPLING_OPERATORS = {
    "_cudnn_attention_backward",
    "_fill_mem_eff_dropout_mask_",
    "_flash_attention_forward_no_dropout_inplace",
    "_fused_sdp_choice",
    "_lstm_mps",
    "_nested_tensor_softmax_with_shape",
    "_scaled_dot_product_attention_math_for_mps",
    "_scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_fused_attention_overrideable",
    "_triton_scaled_dot_attention",
    "miopen_rnn",
}
# CUDA kernels with built-in dropout, which the public operators reach only with `fused_dropout`.
FUSED_OPERATORS = {
    "_cudnn_attention_forward",
    "_cudnn_init_dropout_state",
    "_cudnn_rnn",
    "_efficient_attention_forward",
    "_flash_attention_forward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_flash_attention",
}
GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
SHAPE = (4, 6, 8)


def find_seeded_overloads():
    """Return the overloads that sample on a CPU, by name."""
    overloads = {}
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, local_name = name.partition("::")
        packet_name, _, overload_name = local_name.partition(".")
        if namespace == "aten" and packet_name not in {
            *NON_SAMPLING_OPERATORS,
            *FUSED_OPERATORS,
            "_fused_dropout",  # CUDA only
        }:
            overload = getattr(getattr(aten, packet_name), overload_name or "default")
            if torch.Tag.nondeterministic_seeded in overload.tags:
                overloads[local_name] = overload
    return dict(sorted(overloads.items()))


def create_ramp(shape, device, low=0.125, high=0.875):
    """Return values that are equal on every device, unlike those of `torch.linspace` there."""
    return torch.linspace(low, high, torch.Size(shape).numel()).view(shape).to(device)


def _create_recurrent_arguments(packet_name, device):
    width, gate_count = SHAPE[-1], GATE_COUNTS[packet_name]
    hidden = torch.zeros(2, 6, width, device=device)
    return {
        "data": create_ramp((24, width), device),
        "batch_sizes": torch.tensor([6, 6, 6, 6]),
        "hx": [hidden, hidden] if packet_name == "lstm" else hidden,
        "params": [create_ramp((gate_count * width, width), device, -0.2, 0.3) for _ in range(4)],
        "has_biases": False,
        "num_layers": 2,
        "dropout": 0.5,
        "bidirectional": False,
        "batch_first": False,
    }


def call_overload(overload, device):
    """Call `overload` with arguments chosen by their names, and return its first output."""
    schema = overload._schema
    packet_name = schema.name.removeprefix("aten::")
    shape = {"multinomial": (24, 8), "randperm": (50,)}.get(packet_name, SHAPE)
    tensors = {"count": (5, 40)}
    values = {"size": SHAPE, "n": 50, "num_samples": 3, "generator": None, "device": device}
    values |= {"low": 2, "from": 2, "high": 1000, "to": 1000, "mean": 1.0, "std": 2.0}
    values |= {"p": 0.25, "dropout_p": 0.25, "train": True, "training": True}
    if packet_name in GATE_COUNTS:
        values |= _create_recurrent_arguments(packet_name, device)
    if packet_name.startswith("rrelu"):
        tensors["self"] = -2, 1
    if packet_name.startswith("uniform"):
        values["to"] = 3.0
    arguments = []
    for argument in schema.arguments:
        name = argument.name
        if argument.is_out and name != "noise":
            is_index = packet_name in ("multinomial", "randperm")
            dtype = torch.bool if name == "out1" else torch.int64 if is_index else torch.float32
            out_shape = SHAPE if packet_name.endswith(("_like", "normal", "noise")) else 0
            value = torch.empty(out_shape, dtype=dtype, device=device)
        elif str(argument.type) == "Tensor" and name == "high":
            value = torch.tensor(1000)
        elif str(argument.type) == "Tensor" and not isinstance(values.get(name), torch.Tensor):
            value = create_ramp(shape, device, *tensors.get(name, ()))
            value = value.floor() if name == "count" else value
        elif name in values:
            value = values[name]
        else:
            value = argument.default_value
        if not (argument.kwarg_only and argument.has_default_value() and name not in values):
            arguments.append((argument, value))
    result = overload(
        *(value for argument, value in arguments if not argument.kwarg_only),
        **{argument.name: value for argument, value in arguments if argument.kwarg_only},
    )
    return result[0] if isinstance(result, tuple) else result
