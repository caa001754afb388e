"""A stand-in for the NPU, under the real vllm-ascend.

torch_npu cannot be imported without CANN. Its operators are defined here from the schemas in its own wheel,
so torch rejects a wrong call, and an operator runs only if a test has given it a body for the CPU:

    @device.body("npu_quantize")
    def quantize(x, scales, zero_points, dtype, axis=1, div_mode=True): ...

Work on a stream is done when the call returns. Each thread has its own current device and stream.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
import threading
import types
from unittest import mock

import torch
import yaml

_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
# Imported by vllm-ascend at start-up, and of no use to a cache.
_ABSENT = ("torch_npu", "acl", "fla_npu", "memfabric_hybrid", "torchvision")

_library = torch.library.Library("npu", "DEF")
_thread = threading.local()


def body(name):
    """Give an operator, as `name` or `name.overload`, the decorated function as its body on a CPU."""

    def register(function):
        _library.impl(name, function, "CPU", allow_override=True)
        return function

    return register


class Event:
    def __init__(self, *args, **kwargs):
        self.stream = None

    def record(self, stream=None):
        self.stream = stream or current_stream()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return True

    def synchronize(self):
        pass


class Stream:
    def __init__(self, device=None, priority=0, **kwargs):
        self.device = device

    def record_event(self, event=None):
        event = event or torch.npu.Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        pass


_default_stream = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", _default_stream)


@contextlib.contextmanager
def stream(chosen):
    before, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = before


def set_device(device):
    _thread.device = device


def selected():
    """What this thread last gave to `torch.npu.set_device`, or None."""
    return getattr(_thread, "device", None)


class OnHost(torch.overrides.TorchFunctionMode):
    """Inside this, a tensor that is asked for on an NPU is made on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.device:
            args, kwargs = (
                map(_on_host, args),
                {key: _on_host(value) for key, value in (kwargs or {}).items()},
            )
            if isinstance(kwargs.get("device"), int):  # the current one, by its number
                kwargs["device"] = "cpu"
        return function(*args, **(kwargs or {}))


def _on_host(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).split(":")[0] == "npu" else value


class _Absent(types.ModuleType):
    """A module of which everything can be imported."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, value := mock.MagicMock(name=f"{self.__name__}.{name}"))
        return value


class _TorchNpu(types.ModuleType):
    """Has the real operators and no others, so a misspelt one fails as it would on a device."""

    # Its own dtypes, which are plain numbers.
    hifloat8, float8_e8m0fnu, float4_e2m1fn_x2 = 290, 293, 296

    def __getattr__(self, name):
        return getattr(torch.ops.npu, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return (_TorchNpu if spec.name == "torch_npu" else _Absent)(spec.name)

    def exec_module(self, module):
        pass


@functools.cache
def install():
    """Before vLLM is imported."""
    text = importlib.metadata.distribution("torch-npu").locate_file(_SCHEMAS).read_text()
    schemas = yaml.load(text, yaml.CSafeLoader)
    for entry in schemas["custom"]:
        _library.define(entry["func"])

    npu = types.ModuleType("torch.npu")
    vars(npu).update(
        Event=Event,
        ExternalEvent=Event,
        Stream=Stream,
        NPUGraph=type("NPUGraph", (), {}),
        config=types.SimpleNamespace(),
        current_device=lambda: 0,
        current_stream=current_stream,
        default_stream=lambda device=None: _default_stream,
        device_count=lambda: 16,
        empty_cache=lambda: None,
        get_soc_version=lambda: 223,  # an A2, as the wheel is built for
        is_available=lambda: False,  # so that torch's own code keeps to the CPU
        is_current_stream_capturing=lambda: False,
        is_initialized=lambda: False,
        memory=_Absent("torch.npu.memory"),
        set_device=set_device,
        stream=stream,
        synchronize=lambda device=None: None,
    )
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)
    torch.version.cann = "9.2.1"
    torch.distributed.is_hccl_available = lambda: True

    # transformers would take our stand-in for the real package, and decides once.
    import transformers.utils.import_utils as found

    found.is_torchvision_available()
    sys.modules["vllm.cumem_allocator"] = None  # CUDA's, which the build for Ascend lacks
    sys.meta_path.insert(0, _Finder())
    importlib.import_module("torch_npu").npu = sys.modules["torch_npu.npu"] = npu
