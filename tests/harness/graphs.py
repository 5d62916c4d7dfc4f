"""CUDA graphs on the CPU: a capture records operations and launches, and a replay repeats them on the same memory.

As on a GPU, a capture changes nothing that was there before it, a replay runs none of the caller's Python, and
reading a value during a capture is an error. It cannot see streams.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

recording = []  # the work of the capture in progress, if there is one


def queue(work):
    if recording:
        recording[0].append(work)
    else:
        work()


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operation._schema
        if torch.Tag.data_dependent_output in operation.tags or operation is torch.ops.aten.nonzero.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if schema.is_mutable:
            named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
            written = [
                named.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write
            ]
            if torch.Tag.inplace_view not in operation.tags:
                queue(lambda: operation(*args, **kwargs))
                if any(x.untyped_storage().data_ptr() not in self.made for x in _tensors(written)):
                    return written[0] if schema.returns else None
            return operation(*args, **kwargs)
        result = operation(*args, **kwargs)
        given = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs))}
        if fresh := {x.untyped_storage().data_ptr() for x in _tensors(result)} - given:
            self.made |= fresh
            if "empty" in schema.name:
                queue(result.zero_)  # this also keeps it alive
                result.zero_()
            else:
                queue(lambda: torch._foreach_copy_(_tensors(result), _tensors(operation(*args, **kwargs))))
        return result


class Graphs:
    replays = 0

    def __init__(self, device=None):
        pass

    @staticmethod
    def in_progress():
        return bool(recording)

    def rehearse(self, step):
        return step()

    def capture(self, step):
        recording.append(work := [])
        try:
            with _Recorder():
                result = step()
        finally:
            recording.clear()

        @torch.inference_mode()
        def replay():
            Graphs.replays += 1
            for each in work:
                each()

        return replay, result
