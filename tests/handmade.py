"""Bundles built node by node, with no torch, whose answers can be worked out by hand."""

import hashlib
import json

import numpy as np
import onnx

# Features are the mean of each 8x8 cell's last channel, from 0 to 1, in 16 equal copies.
TRUNK = """
<ir_version: 10, opset_import: ["" : 20]>
trunk (uint8[n, 64, 64, c] pixels) => (float[n, 16, 8, 8] features, float[n, 1] summary)
<float full = {255}, int64[1] last = {-1}, int64[4] copies = {1, 16, 1, 1}, int64[2] area = {2, 3}>
{
    floats = Cast<to = 1>(pixels)
    channel = Gather<axis = 3>(floats, last)
    planes = Transpose<perm = [0, 3, 1, 2]>(channel)
    cells = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(planes)
    scaled = Div(cells, full)
    features = Tile(scaled, copies)
    summary = ReduceMean<keepdims = 0>(scaled, area)
}
"""
# Each finding's map is slope * (masked mean of the features) + offset, and its logit the maximum.
HEAD = """
<ir_version: 10, opset_import: ["" : 20]>
head (float[1, 16, 8, 8] features MASKS) => (float[n, k] logits, float[k, 8, 8] maps)
<int64[1] passes = {0}, int64[1] channels = {1}, int64[2] area = {2, 3}>
{
    DROPOUT
    mean = ReduceMean(kept, channels)
    sloped = Mul(mean, slopes)
    cells = Add(sloped, offsets)
    logits = ReduceMax<keepdims = 0>(cells, area)
    maps = ReduceMean<keepdims = 0>(cells, passes)
}
"""
GATE = """
<ir_version: 10, opset_import: ["" : 20]>
gate (float[1, 1] summary) => (float[1, 2] scores)
{
    darkness = Neg(summary)
    scores = Concat<axis = 1>(summary, darkness)
}
"""
CHECKS = [
    {"cause": "foreign", "status": "unsupported", "detail": "Not a retina.", "limit": 0.7},
    {"cause": "dark", "status": "ungradable", "detail": "Too dark. Retake it.", "limit": -0.04},
]


def label(**fields):
    return {"display": "Shown", "definition": "Meant.", **fields}


FUNDUS = {
    "exclusive": False,
    "classes": {
        "amd": label(signs=["drusen"]),
        "dr": label(priority="routine"),
        "abnormal": label(catch_all=True, priority="routine", signs=["drusen"]),
    },
    "lesions": {"drusen": label(priority="routine")},
    "not_assessed": ["ped"],
}
OCT = {
    "exclusive": True,
    "classes": {
        "amd": label(priority="routine", signs=["cnv"]),
        "macular_hole": label(priority="urgent"),
        "normal": label(priority="none"),
    },
    "lesions": {"cnv": label(priority="urgent")},
}
# Slopes and offsets: a yellow spot is AMD with drusen, and a white block on a B-scan AMD with CNV.
WEIGHTS = {
    "fundus": ([30, 0, 30, 30], [-9.5, -5, -9.5, -9.5]),
    "oct": ([40, 0, 0, 40], [-33, -6, 0, -33]),
}


def manifest_of(modality, **changes):
    vocabulary = changes.get("vocabulary", FUNDUS if modality == "fundus" else OCT)
    findings = [*vocabulary["classes"], *vocabulary["lesions"]]
    fundus = modality == "fundus"
    return {
        "format": 1,
        "name": modality,
        "version": "1.0.0",
        "modality": modality,
        "preprocessing": {
            "mode": "RGB" if fundus else "L",
            "width": 64,
            "height": 64,
            "crop": "field_of_view" if fundus else "none",
        },
        "vocabulary": vocabulary,
        "sampling": {
            "passes": 100,
            "dropout": [{"input": "mask", "shape": [16, 1, 1], "rate": 0.05}],
        },
        "maps": findings,
        "thresholds": {name: {"present": 0.8, "absent": 0.8} for name in findings},
        "gate": CHECKS,
        "checksums": {"trunk.onnx": "", "head.onnx": "", "gate.onnx": ""},
    } | changes


def write_bundle(folder, modality="fundus", *, dropout_node=False, weights=None, **changes):
    manifest = manifest_of(modality, **changes)
    layers = manifest["sampling"].get("dropout", [])
    masks = "".join(f", float[n, {str(d['shape'])[1:]} {d['input']}" for d in layers)
    steps = ["step0 = Identity(features)"]
    steps += [f"step{i + 1} = Mul(step{i}, {d['input']})" for i, d in enumerate(layers)]
    steps += [f"kept = Identity(step{len(layers)})"]
    if dropout_node:  # takes only the number of passes from the mask
        steps = ["zeros = Sub(mask, mask)", "wide = Add(features, zeros)", "kept = Dropout(wide)"]
    head = onnx.parser.parse_model(
        HEAD.replace("MASKS", masks).replace("DROPOUT", "\n".join(steps))
    )
    for name, values in zip(("slopes", "offsets"), weights or WEIGHTS[modality], strict=True):
        array = np.array(values, np.float32)[: len(manifest["thresholds"]), None, None]
        head.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    graphs = {
        "trunk": onnx.parser.parse_model(TRUNK),
        "head": head,
        "gate": onnx.parser.parse_model(GATE),
    }
    folder.mkdir(parents=True)
    for name, graph in graphs.items():
        data = graph.SerializeToString()
        (folder / f"{name}.onnx").write_bytes(data)
        manifest["checksums"][f"{name}.onnx"] = hashlib.sha256(data).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
