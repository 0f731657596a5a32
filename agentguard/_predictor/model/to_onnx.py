"""Writes boosted trees as ONNX. Both heads share one node, so that one call gives both. Needs the ``train`` extra."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from agentguard._predictor.model.boosting import TreeHead

IR_VERSION, OPSET = 8, 13


def to_onnx(heads: Sequence[TreeHead], width: int) -> bytes:
    columns: defaultdict[str, list[Any]] = defaultdict(list)
    trees = [(output, tree) for output, head in enumerate(heads) for tree in head.booster.dump_model()["tree_info"]]
    for number, (output, tree) in enumerate(trees):
        nodes = [tree["tree_structure"]]
        for index, node in enumerate(nodes):  # The list grows as branches are met.
            leaf = "leaf_value" in node
            row = {
                "nodes_treeids": number,
                "nodes_nodeids": index,
                "nodes_modes": "LEAF" if leaf else "BRANCH_LEQ",
                "nodes_featureids": 0 if leaf else node["split_feature"],
                "nodes_values": 0.0 if leaf else _rounded_down(node["threshold"]),
                "nodes_truenodeids": 0 if leaf else len(nodes),
                "nodes_falsenodeids": 0 if leaf else len(nodes) + 1,
            }
            if leaf:
                weight = float(node["leaf_value"] * heads[output].factor)
                row |= {
                    "target_treeids": number,
                    "target_nodeids": index,
                    "target_ids": output,
                    "target_weights": weight,
                }
            else:
                nodes += node["left_child"], node["right_child"]
            for name, value in row.items():
                columns[name].append(value)

    attributes: dict[str, Any] = {"n_targets": len(heads), "base_values": [head.base for head in heads], **columns}
    graph = helper.make_graph(
        [helper.make_node("TreeEnsembleRegressor", ["inputs"], ["corrections"], domain="ai.onnx.ml", **attributes)],
        "agentguard",
        [helper.make_tensor_value_info("inputs", TensorProto.FLOAT, [None, width])],
        [helper.make_tensor_value_info("corrections", TensorProto.FLOAT, [None, len(heads)])],
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(graph, producer_name="agentguard", ir_version=IR_VERSION, opset_imports=opsets)
    return bytes(model.SerializeToString())


def _rounded_down(threshold: float) -> float:
    """LightGBM's thresholds are doubles. Rounding one up to a float could move an input to the other branch."""
    single = np.float32(min(max(threshold, -3e38), 3e38))
    return float(single if float(single) <= threshold else np.nextafter(single, np.float32(-np.inf)))
