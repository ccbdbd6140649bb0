"""Runs the compile backend's rewrite without Inductor, which is slow."""

import torch

from torch_dnnl_norm import _backend

GROUP_OPERATORS = torch.ops.dnnl_norm.group_norm.default, torch.ops.dnnl_norm.instance_norm.default


def rewritten(model, calls, fullgraph=True, **options):
    """`model` with our rewrite but without Inductor. Lists our operators in `calls`."""

    def backend(module, inputs):
        _backend.rewrite(module)
        for part in module.modules():
            for node in part.graph.nodes:
                if node.target is torch.ops.dnnl_norm.batch_norm.default:
                    calls.append((node.args[8], node.args[10] is not None))
                elif node.target in GROUP_OPERATORS:
                    calls.append((node.args[-6], node.args[-4] is not None))
                elif node.target is torch.ops.dnnl_norm.lrn.default:
                    calls.append("lrn")
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return torch.compile(model, backend=backend, fullgraph=fullgraph, **options)
