"""Which device to run on, and in what precision."""

import torch

from bothways.errors import BothwaysError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
FOUR_BIT = "4bit"  # of the weights; the arithmetic is in the usual precision of the device


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best one here."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise BothwaysError(f"Unknown device {name!r}; use cpu, cuda, cuda:N or mps.")
    missing_cuda = device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    if missing_cuda or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise BothwaysError(f"PyTorch finds no {name} device here; use --device cpu.")
    return device


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """The named precision, or the one that suits the device. A checkpoint's own is ignored.

    Most CPUs emulate half precision, many times slower, and MPS has it on some systems only.
    """
    if name is not None:
        if name not in DTYPES:
            raise BothwaysError(f"Unknown dtype {name!r}; use {', '.join(DTYPES)}.")
        return DTYPES[name]
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32
