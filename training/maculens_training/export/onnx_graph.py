"""A torch module to a compact ONNX graph."""

import logging
import warnings
from typing import TypeVar

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnxscript import optimizer
from torch import Tensor, nn

from maculens.bundle.runtime import ROWS

M = TypeVar("M", bound=nn.Module)


@torch.no_grad()
def round_weights(module: M) -> M:
    """Round the large tensors to 16 bits, which halves their graph. It still runs in 32."""
    for tensor in module.state_dict().values():
        if tensor.ndim > 1:
            tensor.copy_(tensor.half())
    return module


def to_onnx(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str]) -> bytes:
    """An input whose example has two rows may have any number."""
    shapes, count = torch.export.ShapesCollection(), torch.export.Dim(ROWS)
    for tensor in inputs.values():
        shapes[tensor] = {0: count} if len(tensor) == 2 else {}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's notes on its own internals
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes.dynamic_shapes(module, tuple(inputs.values())),
            opset_version=20,
            optimize=False,
            verbose=False,
        )
    assert program
    # onnxruntime optimises as it loads. Left alone, the weights keep their names and their
    # 16 bits, so a later run can start from them.
    weights = set(module.state_dict())
    optimizer.fold_constants(
        program.model,
        onnx_shape_inference=True,
        should_fold=lambda node: (
            False if any(value and value.name in weights for value in node.inputs) else None
        ),
    )
    optimizer.remove_unused_nodes(program.model)
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # The exporter records stack traces, with the paths of the machine that trained.
    for part in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        part.ClearField("metadata_props")
    _store_as_halves(graph)
    return bytes(model.SerializeToString())


def _store_as_halves(graph: onnx.GraphProto) -> None:
    """Only where that loses nothing. onnxruntime folds the casts away when it loads the graph."""
    for tensor in graph.initializer:
        values, name = numpy_helper.to_array(tensor), tensor.name
        if values.dtype == np.float32 and values.size > 1024:
            halves = values.astype(np.float16)
            if np.array_equal(values, halves):
                tensor.CopyFrom(numpy_helper.from_array(halves, f"{name}.half"))
                cast = helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
                graph.node.insert(0, cast)
