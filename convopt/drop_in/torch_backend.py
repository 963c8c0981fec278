"""The backend behind `torch.compile(model, backend="convopt")`, for inference on the CPU.

PyTorch hands over a graph whose weights are among its arguments, but convopt folds and packs
weights. So the graph is exported to ONNX at its first call, with that call's weights as constants,
and each later call checks by a hash that the weights are still those.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import torch
import xxhash

from convopt.drop_in.session import InferenceSession
from convopt.graph.protos import scopes_of
from convopt.support.log import log
from convopt.support.text import printable

_MOST_SESSIONS = 8  # of one graph; an ensemble has one for each set of weights
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")  # how those operators' names begin


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are the keywords of `InferenceSession`, and `frozen`, which skips the hashing."""
    if reason := _refusal(graph):
        _log_fallback(reason)
        return cast(Callable[..., Any], graph)
    return _Runner(graph, example_inputs, dict(options or {}))


class _Runner:
    def __init__(
        self, graph: torch.fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self._graph, self._is_frozen = graph, options.pop("frozen", False)
        self._options = options
        self._sessions: dict[Hashable, InferenceSession] = {}
        self._may_export = True

        # Each argument is a weight, an input, a varying size of an input, or some other number.
        self._weights = [place for place, each in enumerate(examples) if _is_weight(each)]
        tensors = (place for place, each in enumerate(examples) if torch.is_tensor(each))
        self._inputs = [place for place in tensors if place not in self._weights]
        traced = _traced_arguments(graph)
        self._varying = {
            (place, axis): str(size)
            for place in self._inputs
            for axis, size in enumerate(traced[place].shape)
            if isinstance(size, torch.SymInt)
        }
        axes = {symbol: axis for axis, symbol in self._varying.items()}
        numbers = {place: str(x) for place, x in enumerate(traced) if not torch.is_tensor(x)}
        self._sizes = {place: axes[symbol] for place, symbol in numbers.items() if symbol in axes}
        self._numbers = [place for place in numbers if place not in self._sizes]

    def __call__(self, *arguments: Any) -> Any:
        weights = [
            *(arguments[place] for place in self._weights),
            *self._graph.state_dict().values(),
        ]
        key = (
            *map(torch.Tensor.data_ptr if self._is_frozen else _hash, weights),
            *(arguments[place] for place in self._numbers),
        )
        if key in self._sessions or self._may_export:
            try:
                session = self._sessions.get(key) or self._new_session(key, arguments)
                arrays = (arguments[place].numpy(force=True) for place in self._inputs)
                feed = {f"input{index}": array for index, array in enumerate(arrays)}
                return tuple(map(torch.from_numpy, session.run(None, feed)))
            except Exception as error:  # The exporter's failures share no narrower class.
                self._sessions.pop(key, None)
                self._may_export = False
                _log_fallback(str(error).strip().partition("\n")[0])
        return self._graph(*arguments)

    def _new_session(self, key: Hashable, arguments: Sequence[Any]) -> InferenceSession:
        if len(self._sessions) >= _MOST_SESSIONS:
            raise NotImplementedError(f"its weights have changed {_MOST_SESSIONS} times")
        inputs = {f"input{index}": arguments[place] for index, place in enumerate(self._inputs)}
        varying = [
            {axis: torch.export.Dim.AUTO for owner, axis in self._varying if owner == place}
            for place in self._inputs
        ]
        with warnings.catch_warnings(action="ignore"):  # They are about a model that we made.
            program = torch.onnx.export(
                _WithWeights(self._graph, arguments, self._inputs, self._sizes),
                tuple(tensor.clone() for tensor in inputs.values()),
                input_names=list(inputs),
                dynamic_shapes=(tuple(varying),) if self._varying else None,
                dynamo=True,
                verbose=False,
            )
        model, outputs = program.model_proto, program.exported_program.graph_signature.output_specs
        if any(output.kind.name != "USER_OUTPUT" for output in outputs):
            raise NotImplementedError("it changes an input or a buffer in place")
        if any(node.op_type.startswith(_RANDOM) for each in scopes_of(model) for node in each.node):
            raise NotImplementedError("it draws random numbers, which must be PyTorch's own")
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        options = {"threads": torch.get_num_threads(), "input_shapes": shapes, **self._options}
        session = self._sessions[key] = InferenceSession(model, **options)
        return session


class _WithWeights(torch.nn.Module):  # type: ignore[misc]
    """A graph as a module that takes only its inputs. Its other arguments are one call's."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        arguments: Sequence[Any],
        inputs: Sequence[int],
        sizes: Mapping[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        self.graph, self.inputs, self.sizes, self.count = graph, inputs, sizes, len(arguments)
        for place, argument in enumerate(arguments):
            if not torch.is_tensor(argument):
                setattr(self, f"argument{place}", argument)
            elif place not in inputs:
                self.register_buffer(f"argument{place}", argument.detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        arguments: list[Any] = [
            getattr(self, f"argument{place}", None) for place in range(self.count)
        ]
        for place, tensor in zip(self.inputs, tensors, strict=True):
            arguments[place] = tensor
        for place, (owner, axis) in self.sizes.items():
            arguments[place] = arguments[owner].shape[axis]
        return self.graph(*arguments)


def _refusal(graph: torch.fx.GraphModule) -> str | None:
    """Why the graph's effects are more than new arrays on the CPU, if they are."""
    (output,) = graph.graph.find_nodes(op="output")
    results: list[Any] = [getattr(node, "meta", {}).get("example_value") for node in output.args[0]]
    if not results or not all(map(torch.is_tensor, results)):
        return "it returns something other than tensors"
    if any(result.requires_grad for result in results):
        return "it needs gradients: call it under torch.no_grad()"
    tensors = [*filter(torch.is_tensor, _traced_arguments(graph))]
    if any(tensor.device.type != "cpu" for tensor in (*tensors, *results)):
        return "it is not on the CPU"
    taken = {id(tensor.untyped_storage()) for tensor in tensors}
    if len({id(result.untyped_storage()) for result in results} - taken) < len(results):
        return "it returns a view of another tensor"
    return None


def _traced_arguments(graph: torch.fx.GraphModule) -> list[Any]:
    """They have a symbol in place of each size that may vary."""
    return [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]


def _is_weight(value: Any) -> bool:
    """PyTorch marks a module's buffers as static inputs."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def _hash(tensor: torch.Tensor) -> int:
    """PyTorch's own count of a tensor's changes misses those made through `.data` or NumPy."""
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
    return int(xxhash.xxh3_64_intdigest(data))


def _log_fallback(reason: str) -> None:
    log.warning(printable(f"convopt: PyTorch runs a graph: {reason}"))
