"""Makes XLA's CPU devices pass for GPUs, so that programs run through the CUDA back end.

The module, its handlers and the device algorithms are the real ones. Under them lie
fake_runtime.cc and fake_cublas.cc. Call `install` before importing jaxcoll.
"""

import ctypes
import itertools
from functools import partial
from pathlib import Path

import jax
from jax.interpreters import mlir
from jaxlib import _jax

library = None  # the module's shared library, once installed

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _redirect_lowerings():
    register = mlir.register_lowering

    def redirected(primitive, rule, platform=None, **options):
        if not primitive.name.startswith("jaxcoll_") or platform is None:
            register(primitive, rule, platform, **options)
        elif platform == "cuda":
            register(primitive, rule, "cpu", **options)

    mlir.register_lowering = redirected


def _redirect_targets():
    register, slots = jax.ffi.register_ffi_target, itertools.count()
    handler_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    library.fake_wrap.restype = handler_type
    library.fake_wrap.argtypes = [ctypes.c_size_t, ctypes.c_void_p]

    def redirected(name, stages, platform="cpu", **options):
        if not name.startswith("jaxcoll_"):
            register(name, stages, platform, **options)
        elif platform == "CUDA":
            handler = library.fake_wrap(next(slots), _capsule_pointer(stages["execute"], None))
            stages = {"instantiate": stages["instantiate"], "execute": jax.ffi.pycapsule(handler)}
            register(name, stages, "cpu", **options)

    jax.ffi.register_ffi_target = redirected


def install(folder):
    """`folder` holds the stand-ins."""
    global library
    folder = Path(folder).resolve()
    library = ctypes.CDLL(str(next(folder.glob("_cuda_native*.so"))))
    # No program uses gloo, but it would listen on whatever address the host's name has.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _redirect_lowerings()
    _redirect_targets()

    import jaxcoll
    from jaxcoll._src.cuda import backend as cuda
    from jaxcoll._src.cuda import extension, gpu_buffers, gpus
    from jaxcoll._src.memory import buffers

    jaxcoll.__path__ = [str(folder), *jaxcoll.__path__]
    buffers._Kind.memory = property(lambda kind: cuda.memory(kind.mesh))
    cuda._has_fp8 = lambda device: True
    extension.cublas_path = lambda: str(folder / "libfake_cublas.so")
    gpus.is_gpu = lambda device: True
    gpus.ordinal = gpu_buffers.ordinal = lambda device: device.id
