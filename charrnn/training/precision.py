"""Mixed precision: the dtype in which a training step multiplies, and loss scaling."""

import logging

import torch
from torch import Tensor

from charrnn.config import Config
from charrnn.errors import SettingError, format_option_name
from charrnn.model.config import ModelConfig

# In a smaller step, converting to bfloat16 costs as much as it saves.
MIN_BFLOAT16_CPU_FLOPS = 8e7
# Before this version, a recurrent layer in bfloat16 bypasses cuDNN's kernels.
MIN_BFLOAT16_CUDNN_VERSION = 91300
MIN_TENSOR_CORE_CAPABILITY = (7, 0)

log = logging.getLogger(__name__)


def has_bfloat16(device: str) -> bool:
    """Whether the hardware supports it. Emulation is several times slower than float32."""
    if device.startswith("cuda"):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device != "cpu" or not hasattr(torch.cpu, "get_capabilities"):  # torch 2.11 lacks it
        return False
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16")
    return bool(has_instructions and torch.backends.mkldnn.is_available())


def choose_compute_dtype(config: Config, model_config: ModelConfig, device: str) -> torch.dtype:
    is_cuda = device.startswith("cuda")
    has_fast_rnn = is_cuda and (torch.backends.cudnn.version() or 0) >= MIN_BFLOAT16_CUDNN_VERSION
    if config.precision == "bfloat16" and is_cuda:
        if not has_bfloat16(device):
            option = f"{format_option_name('precision')} bfloat16"
            raise SettingError(f"{device} does not support {option}; expected float16 or auto")
        if not has_fast_rnn:
            log.warning("with this cuDNN, bfloat16 is several times slower than float16")
    if config.precision != "auto":
        dtype: torch.dtype = getattr(torch, config.precision)
        return dtype
    if not is_cuda:
        step_flops = model_config.flops * config.batch_size * config.window
        is_faster = step_flops >= MIN_BFLOAT16_CPU_FLOPS and has_bfloat16(device)
        return torch.bfloat16 if is_faster else torch.float32
    # cuDNN's fastest recurrent kernels take float16, which a ReLU's state could overflow.
    if model_config.cell_type.ceiling:
        return torch.bfloat16 if has_bfloat16(device) and has_fast_rnn else torch.float32
    has_tensor_cores = torch.cuda.get_device_capability(device) >= MIN_TENSOR_CORE_CAPABILITY
    return torch.float16 if has_tensor_cores else torch.float32


class LossScaler:
    """Keeps float16 gradients from underflowing. Unlike `torch.amp.GradScaler`, it never
    synchronises with the host, so a CUDA graph can replay it."""

    INITIAL_SCALE, MAX_SCALE = 2.0**12, 2.0**20
    GROWTH_FACTOR = 2 ** (1 / 500)

    def __init__(self, device: str) -> None:
        self.scale = torch.full((1,), self.INITIAL_SCALE, dtype=torch.float32, device=device)

    def unscale(self, gradient: Tensor) -> None:
        """A gradient that overflowed becomes zero, and halves the scale."""
        gradient /= self.scale
        is_finite = gradient.norm().isfinite()
        gradient.masked_fill_(~is_finite, 0)
        self.scale.mul_(torch.where(is_finite, self.GROWTH_FACTOR, 0.5)).clamp_(1, self.MAX_SCALE)
