"""Programs with symbolic shapes: traced once, stored, and run at any size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.export import Exported
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcoll._src.collectives import reduce
from jaxcoll._src.core import hooks, hosts, settings, tracing
from jaxcoll._src.export import bodies, container
from jaxcoll._src.memory import tokens
from jaxcoll._src.memory.buffers import SymmetricBuffer

_Spec = list[list[str]]  # a PartitionSpec as JSON holds it: the axes of each dimension


@dataclass(frozen=True)
class _Description:
    axes: dict[str, int]
    devices: list[int]
    in_specs: list[_Spec]
    out_specs: list[_Spec]
    no_gradient: str | None  # why there is no backward module


def _plain(spec: PartitionSpec) -> _Spec:
    return [
        [] if axes is None else [axes] if isinstance(axes, str) else list(axes) for axes in spec
    ]


def _partition(spec: _Spec) -> PartitionSpec:
    return PartitionSpec(*(tuple(axes) or None for axes in spec))


def _trees(module: Any) -> tuple[Any, Any]:
    """Those of a module's arguments, without the witnesses, and of its results."""
    positional, _ = module.in_tree.children()
    return positional.children()[1], module.out_tree


def _inexact(leaves: Sequence[Any]) -> list[int]:
    return [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _pick(items: Sequence[Any], indexes: Sequence[int]) -> list[Any]:
    return [items[i] for i in indexes]


class Program:
    """A per-device function and its gradient, for every size that its symbolic shapes allow."""

    def __init__(self, description: _Description, modules: Sequence[Exported], mesh: Mesh) -> None:
        self._description, self._modules, self._mesh = description, modules, mesh
        self._in_tree, self._out_tree = _trees(modules[0])
        code = modules[0].mlir_module()
        self._has_messages = "jaxcoll_v1_send" in code or "jaxcoll_v1_recv" in code
        hooks.install_pass()
        hooks.start_gpus()
        run = jax.custom_vjp(self._forward)
        run.defvjp(lambda leaves: (self._forward(leaves), leaves), self._backward)
        self._run = jax.jit(run)

    def call(self, *arrays: Any) -> Any:
        """Runs the program on global arrays. Works under `jit` and `grad`."""
        leaves, tree = jax.tree.flatten(arrays)
        if tree != self._in_tree:
            raise TypeError(f"Program.call: the arguments are {tree}, but must be {self._in_tree}")
        if self._has_messages:
            stored = self._modules[0].in_avals[len(leaves) :]  # after a witness for each
            leaves = list(map(tokens.as_stored, leaves, stored))
        return self._out_tree.unflatten(self._run(leaves))

    def serialize(self) -> bytes:
        """The program as bytes for `jaxcoll.deserialize`. JAX can read them for 6 months."""
        modules = [module.serialize() for module in self._modules]
        return container.pack(asdict(self._description), modules)

    def _forward(self, leaves: list[jax.Array]) -> list[jax.Array]:
        settings.load()
        if any(tracing.is_symbolic(*leaf.shape) for leaf in leaves):
            raise ValueError(
                "Program.call: the shapes are symbolic. Export the whole function instead"
            )
        specs = self._description
        return self._launch(self._modules[0], leaves, leaves, specs.in_specs, specs.out_specs)

    def _backward(self, leaves: list[jax.Array], cotangents: list[jax.Array]) -> tuple[list[Any]]:
        specs = self._description
        if specs.no_gradient is not None:
            raise TypeError(f"Program.call: the program has no gradient: {specs.no_gradient}")
        inputs, outputs = _inexact(leaves), _inexact(self._modules[0].out_avals)
        gradients = self._launch(
            self._modules[1],
            leaves,
            leaves + _pick(cotangents, outputs),
            specs.in_specs + _pick(specs.out_specs, outputs),
            _pick(specs.in_specs, inputs),
        )
        by_input = dict(zip(inputs, gradients, strict=True))
        return ([by_input.get(i) for i in range(len(leaves))],)

    def _launch(
        self,
        module: Exported,
        arguments: list[jax.Array],
        operands: list[jax.Array],
        in_specs: list[_Spec],
        out_specs: list[_Spec],
    ) -> list[jax.Array]:
        shapes = [bodies.witness(argument) for argument in arguments]
        tree, _ = _trees(module)

        def per_device(*local: jax.Array) -> list[jax.Array]:
            witnesses = [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]
            return jax.tree.leaves(module.call(witnesses, tree.unflatten(local)))

        specs = tuple(map(_partition, in_specs))
        if self._mesh.explicit_axes:
            operands = jax.sharding.reshard(operands, [NamedSharding(self._mesh, s) for s in specs])
        return jax.shard_map(
            per_device,
            mesh=self._mesh,
            in_specs=specs,
            out_specs=list(map(_partition, out_specs)),
            check_vma=False,  # export has checked it
        )(*operands)


class _Tracing:
    """Takes the per-device jaxprs of a function and of its gradient from one run of shard_map."""

    def __init__(self, fn: Callable[..., Any], mesh: Mesh, out_specs: Any, check_vma: bool) -> None:
        self._fn, self._mesh, self._prefix, self._check_vma = fn, mesh, out_specs, check_vma
        self.jaxprs: list[ClosedJaxpr] = []
        self.no_gradient: str | None = None

    def run(self, arguments: Any, in_specs: list[_Spec]) -> Any:
        self.jaxprs.append(jax.make_jaxpr(self._forward)(arguments))
        if any(isinstance(constant, Tracer) for constant in self.jaxprs[0].consts):
            raise ValueError("export: fn closes over a traced value. Pass that as an argument")
        leaves = jax.tree.leaves(arguments)
        results = jaxpr_as_fun(self.jaxprs[0])(*leaves)
        try:
            cotangents = _pick(results, _inexact(results))
            self.jaxprs.append(jax.make_jaxpr(self._backward(in_specs))(leaves, cotangents))
        except (NotImplementedError, TypeError, ValueError) as error:
            self.no_gradient = str(error)  # which matters only to whoever asks for one
        return jax.tree.unflatten(self.out_tree, results)

    def _forward(self, arguments: Any) -> list[jax.Array]:
        result = self._fn(*arguments)
        leaves, self.out_tree = jax.tree.flatten(result)
        self.out_specs = [
            _plain(s) for s in jax.tree.leaves(jax.tree.broadcast(self._prefix, result))
        ]
        pairs = zip(leaves, self.out_specs, strict=True)
        return [tracing.vary(jnp.asarray(y), set().union(*spec)) for y, spec in pairs]

    def _copies(self, spec: _Spec) -> tuple[str, ...]:
        """Without check_vma, the axes along which shard_map takes a value to be copied."""
        mentioned = set().union(*spec)
        return (
            () if self._check_vma else tuple(a for a in self._mesh.axis_names if a not in mentioned)
        )

    def _backward(self, in_specs: list[_Spec]) -> Callable[..., list[jax.Array]]:
        forward = self.jaxprs[0]
        inputs, outputs = _inexact(forward.in_avals), _inexact(forward.out_avals)

        def backward(leaves: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
            def of_inexact(*values: jax.Array) -> list[jax.Array]:
                given = dict(zip(inputs, values, strict=True))
                results = jaxpr_as_fun(forward)(*(given.get(i, x) for i, x in enumerate(leaves)))
                return _pick(results, outputs)

            shares = [
                y / math.prod(self._mesh.shape[axis] for axis in self._copies(self.out_specs[i]))
                for i, y in zip(outputs, cotangents, strict=True)
            ]
            gradients = jax.vjp(of_inexact, *_pick(leaves, inputs))[1](shares)
            pairs = zip(inputs, gradients, strict=True)
            return [reduce.psum(x, self._copies(in_specs[i])) for i, x in pairs]

        return backward


def export(
    fn: Callable[..., Any], *, mesh: Mesh, in_specs: Any, out_specs: Any, check_vma: bool = True
) -> Callable[..., Program]:
    """Like `jax.export.export` of a `shard_map`, but symbolic shapes work.

        shape = jax.export.symbolic_shape("2*m, 64")
        program = export(fn, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(
            jax.ShapeDtypeStruct(shape, jnp.float32)
        )
        program.call(jnp.ones((6, 64)))

    `fn` is the per-device function, and is traced once. The shapes are global.
    """
    _check_mesh("export", mesh)

    def build(*specs: Any) -> Program:
        is_buffer = lambda x: isinstance(x, SymmetricBuffer)  # noqa: E731
        if any(map(is_buffer, jax.tree.leaves(specs, is_leaf=is_buffer))):
            raise TypeError("export: a SymmetricBuffer lives in one job, and cannot be exported")
        leaves, in_tree = jax.tree.flatten(specs)
        prefix = tuple(in_specs) if isinstance(in_specs, list) else in_specs
        flat_specs = [_plain(spec) for spec in jax.tree.leaves(jax.tree.broadcast(prefix, specs))]
        arguments = [_argument(x, spec, mesh) for x, spec in zip(leaves, flat_specs, strict=True)]
        traced = _Tracing(fn, mesh, out_specs, check_vma)
        mapped = jax.shard_map(
            lambda *local: traced.run(local, flat_specs),
            mesh=mesh,
            in_specs=prefix,
            out_specs=out_specs,
            check_vma=check_vma,
        )
        jax.eval_shape(mapped, *jax.tree.unflatten(in_tree, arguments))

        witnesses = [bodies.witness(argument) for argument in arguments]
        name = getattr(fn, "__name__", "program")
        modules: list[Exported] = []
        for jaxpr in traced.jaxprs:
            flat = [
                jax.tree.structure([0] * len(side)) for side in (jaxpr.in_avals, jaxpr.out_avals)
            ]
            trees = (flat[0], flat[1]) if modules else (in_tree, traced.out_tree)
            modules.append(bodies.export_body(name, jaxpr, trees, witnesses, mesh, check_vma))
        description = _Description(
            dict(mesh.shape), _ids(mesh), flat_specs, traced.out_specs, traced.no_gradient
        )
        return Program(description, modules, mesh)

    return build


def deserialize(data: bytes | bytearray, *, mesh: Mesh) -> Program:
    """Reads what `Program.serialize` wrote, to run on any devices in a mesh of the same shape.

    A program is code: load only those that you trust.
    """
    _check_mesh("deserialize", mesh)
    fields, blobs = container.unpack(data)
    if list(fields["axes"].items()) != list(mesh.shape.items()):
        raise ValueError(
            f"deserialize: mesh has the axes {dict(mesh.shape)}, but the program was exported for "
            f"{fields['axes']}. Export it again for this mesh"
        )
    # Raises if jaxcoll.initialize is needed.
    hosts.share_a_host("deserialize", (device.process_index for device in mesh.devices.flat))
    modules = [_read_module(blob) for blob in blobs]
    if fields["devices"] != _ids(mesh):
        modules = [bodies.move_to(module, _ids(mesh)) for module in modules]
    return Program(_Description(**{**fields, "devices": _ids(mesh)}), modules, mesh)


def _read_module(blob: bytearray) -> Exported:
    """Reads all of it now, since JAX would come upon a module that is too old only at the call."""
    try:
        module = jax.export.deserialize(blob)
        oldest = jax.export.minimum_supported_calling_convention_version
        if module.calling_convention_version < oldest:
            raise ValueError(f"its calling convention is older than version {oldest}")
        module.mlir_module()
    except Exception as error:  # the checksum has matched, and JAX has no one type for this
        raise ValueError(
            f"deserialize: JAX {jax.__version__} cannot read this program ({error}). JAX promises "
            "to read an export for 6 months after the JAX that wrote it, and an older JAX may "
            "not read a newer one's. Export it again with this JAX"
        ) from error
    return module


def _ids(mesh: Mesh) -> list[int]:
    return [device.id for device in mesh.devices.flat]


def _check_mesh(op: str, mesh: Any) -> None:
    if not isinstance(mesh, Mesh) or not all(isinstance(name, str) for name in mesh.axis_names):
        raise TypeError(f"{op}: mesh must be a concrete Mesh whose axis names are strings: {mesh}")


def _argument(x: Any, spec: _Spec, mesh: Mesh) -> jax.ShapeDtypeStruct:
    for axis, (size, names) in enumerate(zip(x.shape, spec, strict=False)):
        devices = math.prod(mesh.shape.get(name, 1) for name in names)
        what = f"dimension {axis} of the argument {x.shape}"
        tracing.divide("export", what, size, devices, f"the devices along {names}")
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, _partition(spec)))
