"""Loading a checkpoint into the fastest forward pass and kernels that pass the self-check."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import transformers

from tokenspool.errors import StartError, first_line
from tokenspool.workers.engine.kernels.cpu.build import BuildError, InstructionSet, runnable_sets
from tokenspool.workers.engine.kernels.cpu.kernels import NATIVE_DTYPES, NativeKernels
from tokenspool.workers.engine.kernels.cpu.search import NativeSearch
from tokenspool.workers.engine.kernels.interface import Kernels, KvShape
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.checkpoint import Checkpoint
from tokenspool.workers.engine.loading.converted import ConvertedCheckpoint, Fp8Checkpoint
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.gguf.checkpoint import GgufCheckpoint
from tokenspool.workers.engine.loading.gpu_faults import check_devices, explain, missing_for_triton
from tokenspool.workers.engine.loading.packed import PackedCheckpoint
from tokenspool.workers.engine.loading.placement import Placement, place
from tokenspool.workers.engine.loading.selfcheck import SelfCheck
from tokenspool.workers.engine.loading.weights import DenseCheckpoint
from tokenspool.workers.engine.memory.budget import KvCost
from tokenspool.workers.engine.memory.devices import (
    is_out_of_memory,
    return_freed_memory,
)
from tokenspool.workers.engine.models.config import (
    context_length,
    not_a_decoder_reason,
    overflows_float16,
    served_config,
    unsupported_reason,
)
from tokenspool.workers.engine.models.fused import FusedModel, can_fuse
from tokenspool.workers.engine.models.general import GeneralModel
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.models.meta import active_parameters, kv_cost
from tokenspool.workers.engine.quantization.fp8 import FP8

log = logging.getLogger(__name__)

T = TypeVar("T")
MakeKernels = Callable[[torch.device], Kernels]
FP8_CAPABILITY = (8, 9)


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    kernel_dir: Path
    dtype: str = "auto"
    kernels: str = "auto"
    threads: int = 1
    more_devices: tuple[torch.device, ...] = ()  # the layers are spread over these as well
    memory_fraction: float = 1.0  # weights beyond this share of a device are refused unread
    quantize: str = ""  # int8, int4 or fp8, to convert the weights as they are read


class Shard(NamedTuple):
    """One device's part of a model."""

    device: torch.device
    weights_bytes: int
    kv: KvCost


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    context_length: int
    vocabulary_size: int
    shards: tuple[Shard, ...]
    parameters: int  # that a token goes through
    quantization: str = ""
    is_exact: bool = False  # A job's text depends only on its request.
    # With a vision tower: what it works in on the first device, and its rows that no step can cut.
    image_bytes: int = 0
    mutual_rows: int = 0
    draft: Model | None = None  # A fused draft model. Its weights and KV are in the first shard.

    @property
    def is_native(self) -> bool:
        """Tell whether its whole forward pass is one call of the C kernels."""
        return self.model.name == "fused" and isinstance(self.model.kernels, NativeKernels)

    @property
    def weights_bytes(self) -> int:
        return sum(share.weights_bytes for share in self.shards)

    @property
    def kv(self) -> KvCost:
        return sum((share.kv for share in self.shards), KvCost(0))


def read_stored_config(folder: Path, choose: Callable[[Any], Any] = lambda config: config) -> Any:
    """Read a checkpoint's configuration, or the part of it that `choose` picks."""
    try:
        return choose(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:
        if "custom code" in str(error) or "does not recognize this architecture" in str(error):
            version = transformers.__version__
            raise NeedsOtherEngineError(f"transformers {version} has no code for it") from error
        raise UnsupportedModelError(f"its config.json is unusable: {first_line(error)}") from error


def read_config(folder: Path) -> Any:
    """Read the configuration of a checkpoint's text model, and refuse one that cannot be served."""
    config = read_stored_config(folder, served_config)
    if reason := not_a_decoder_reason(config):
        raise UnsupportedModelError(reason)
    if reason := unsupported_reason(config):
        raise NeedsOtherEngineError(reason)
    return config


def open_checkpoint(files: Path) -> Checkpoint:
    """Choose the reader of a model's files, and refuse a model that cannot be served."""
    if files.is_file():
        return GgufCheckpoint(files)
    config = read_config(files)
    is_packed = bool(getattr(config, "quantization_config", None))
    return PackedCheckpoint(files, config) if is_packed else DenseCheckpoint(files, config)


def load(files: Path, options: LoadOptions, adapter: Adapter | None = None) -> LoadedModel:
    return load_from(open_checkpoint(files), options, adapter)


def prepare(
    checkpoint: Checkpoint, options: LoadOptions, adapter: Adapter | None = None
) -> tuple[Checkpoint, Adapter | None]:
    """Return the weights as the options have them, and the adapter if it is still to be merged.

    It reads none. It refuses quantized ones outside the fused forward pass, integers anywhere but
    on a CPU, and FP8 anywhere but on a GPU that has it.
    """
    if stored := checkpoint.quantization:
        if reason := _family_fault(checkpoint) or _device_fault(stored, options):
            raise NeedsOtherEngineError(f"its weights are quantized ({stored}), {reason}")
        if adapter:
            raise NeedsOtherEngineError("an adapter cannot be merged into quantized weights")
    if not (wanted := options.quantize):
        return checkpoint, adapter
    if stored and (stored == FP8) != (wanted == FP8):
        raise UnsupportedModelError(f"--quantize {wanted} cannot convert weights in {stored}")
    if reason := _family_fault(checkpoint) or _device_fault(wanted, options):
        has_integers = options.device.type == "cpu" and can_fuse(checkpoint.config)
        cure = "use --quantize int8" if has_integers else "leave it out"
        raise UnsupportedModelError(
            f"--quantize {wanted} makes quantized weights, {reason}; {cure}"
        )
    if wanted == FP8:
        return Fp8Checkpoint(checkpoint, adapter), None
    return ConvertedCheckpoint(checkpoint, wanted, adapter, partial(_search, options)), None


def _family_fault(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    return None if can_fuse(config) else f"and this '{config.model_type}' has no fused forward pass"


def _device_fault(quantization: str, options: LoadOptions) -> str | None:
    on_cpu = options.device.type == "cpu"
    if quantization != FP8:
        return None if on_cpu else "which run here only on a CPU (--devices cpu)"
    needs = "which run here only on a GPU of compute capability 8.9 or more (L4, RTX 4090, H100)"
    if on_cpu:
        # These two compute it slowly, which serves to measure and to test it.
        return None if options.kernels in ("plain", "triton") else needs
    # A plan may be for a GPU that is not here, and a worker refuses such a one in its own words.
    numbers = [device.index or 0 for device in (options.device, *options.more_devices)]
    for number in (each for each in numbers if each < torch.cuda.device_count()):
        if (found := torch.cuda.get_device_capability(number)) < FP8_CAPABILITY:
            return f"{needs}, and GPU {number} has {found[0]}.{found[1]}"
    return None


def load_from(
    checkpoint: Checkpoint, options: LoadOptions, adapter: Adapter | None = None
) -> LoadedModel:
    """Build the model on the first kernels that pass the self-check."""
    checkpoint, adapter = prepare(checkpoint, options, adapter)
    config = checkpoint.config
    # A bare "cuda" would mean each thread's own current device.
    first = torch.device("cuda:0") if options.device == torch.device("cuda") else options.device
    devices = (first, *options.more_devices)
    check_devices(devices)
    if first.type == "cuda":
        torch.cuda.set_device(first)  # or GPU 0 would get a context too
    dtype = choose_dtype(config, options.dtype, options.device)
    on_meta = checkpoint.outline(dtype)
    if adapter:
        adapter.merge_into(on_meta)
    placement = place(on_meta, devices, options.memory_fraction)
    problem = ""
    for make in _kernels_to_try(config, options, dtype):
        kernels = [make(device) for device in devices]
        if problem:
            log.warning("%s; trying the %s kernels", problem, kernels[0].name)
        outcome = _build(config, checkpoint.read(dtype, first), adapter, placement, kernels)
        return_freed_memory()
        if isinstance(outcome, LoadedModel):
            return replace(outcome, quantization=checkpoint.quantization)
        problem = f"the self-check failed on the {kernels[0].name} kernels: {outcome}"
    raise NeedsOtherEngineError(problem)


@torch.no_grad()
def _build(
    config: Any, source: Any, adapter: Adapter | None, placement: Placement, kernels: list[Kernels]
) -> LoadedModel | str:
    """Build the model on these kernels, or return why they fail."""
    first, fused, parameters = kernels[0], can_fuse(config), active_parameters(source)
    try:
        # Other families may keep some weights in float32, and are read in the right type.
        placement.move(source, first.dtype if fused else None)
        if adapter:
            adapter.merge_into(source)
        check = SelfCheck(source, first)
        by_layer = [kernels[home] for home in placement.layer_devices]
        model: Model = (FusedModel if fused else GeneralModel)(source, first, by_layer)
        if mismatch := check.mismatch(model):
            return mismatch
    except (StartError, UnsupportedModelError):
        raise  # Quantized weights are first read here, and other kernels would not mend them.
    except Exception as error:
        if is_out_of_memory(error):
            size = f"{sum(placement.weights) / 1e9:.1f} GB of weights"
            raise UnsupportedModelError(
                f"memory ran out on {first.device} while its {size} were loaded; stop other"
                " programs there, or use more devices or a smaller model"
            ) from error
        return explain(error)
    shapes: list[list[KvShape]] = [[] for _ in kernels]
    for layer, shape in enumerate(model.kv_shapes):
        shapes[placement.layer_devices[layer] if by_layer else 0].append(shape)
    costs = [kv_cost(own, first.dtype) for own in shapes]
    shards = tuple(map(Shard, placement.devices, placement.weights, costs))
    return LoadedModel(model, context_length(config), check.vocabulary_size, shards, parameters)


def choose_dtype(config: Any, name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        named: torch.dtype = getattr(torch, name)
        return named
    stored: torch.dtype = config.dtype
    if stored not in (torch.float16, torch.bfloat16):
        return torch.float32
    if device.type == "cpu":
        return torch.bfloat16
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if overflows_float16(config):
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return stored if has_bfloat16 else torch.float16


def fastest_kernels(config: Any, options: LoadOptions, dtype: torch.dtype) -> Kernels:
    return next(_kernels_to_try(config, options, dtype))(options.device)


def _kernels_to_try(config: Any, options: LoadOptions, dtype: torch.dtype) -> Iterator[MakeKernels]:
    """Yield kernel factories, fastest first. Plain torch comes last, whatever was asked for."""
    on_gpu = options.device.type == "cuda"
    runnable = runnable_sets() if not on_gpu and dtype in NATIVE_DTYPES else []
    names = [*(["triton"] if on_gpu else []), *(each.name for each in runnable), "plain"]
    if options.kernels == "triton" or (on_gpu and options.kernels == "auto"):
        yield from _triton_kernels(on_gpu, dtype, graphs=on_gpu and can_fuse(config))
    elif options.kernels not in ("auto", *names):
        known = ", ".join(names)
        raise UnsupportedModelError(f"--kernels {options.kernels} cannot run it here; use {known}")
    wanted = [each for each in runnable if options.kernels in ("auto", each.name)]
    make = partial(NativeKernels, dtype=dtype, threads=options.threads, cache=options.kernel_dir)
    try:
        if wanted:
            native = _first_that_builds(make, wanted)
            yield lambda _: native
    except BuildError as error:
        log.warning("Using the slower plain torch kernels, as the native ones fail: %s", error)
    yield lambda device: PlainKernels(device, dtype)


def _search(options: LoadOptions) -> NativeSearch:
    make = partial(NativeSearch, threads=options.threads, cache=options.kernel_dir)
    try:
        return _first_that_builds(make, runnable_sets())
    except BuildError as error:
        reason = f"--quantize {options.quantize} needs the native kernels: {error}"
        raise UnsupportedModelError(reason) from error


def _triton_kernels(on_gpu: bool, dtype: torch.dtype, graphs: bool) -> list[MakeKernels]:
    try:
        from tokenspool.workers.engine.kernels.cuda.graphs import CudaRecorder
        from tokenspool.workers.engine.kernels.cuda.kernels import TritonKernels, is_interpreted
    except Exception as error:
        reason = first_line(error)
        log.warning("Using the slower plain torch kernels, as triton does not import: %s", reason)
        return []
    if not on_gpu and not is_interpreted():
        reason = "needs a GPU, or TRITON_INTERPRET=1 to try it out slowly; use auto"
        raise UnsupportedModelError(f"--kernels triton {reason}")
    if not is_interpreted() and (missing := missing_for_triton()):
        log.warning("Using the slower plain torch kernels, as Triton cannot build: %s", missing)
        return []
    recorders = [CudaRecorder, None] if graphs else [None]
    return [partial(TritonKernels, dtype=dtype, recorder=each) for each in recorders]


def _first_that_builds(make: Callable[[InstructionSet], T], sets: list[InstructionSet]) -> T:
    for instructions in sets[:-1]:
        with contextlib.suppress(BuildError):
            return make(instructions)
    return make(sets[-1])
