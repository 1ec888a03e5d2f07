"""Picks the program's own frames from a trace with Python stacks."""

from __future__ import annotations

import functools
import re
import sys

# Shorter calls explain no stall, and are nearly all of a trace's frames.
SHORTEST_FRAME_US = 100

_FRAME = re.compile(r"([^<].*)\((\d+)\): (.+)")
_INSTALLED = re.compile(
    r"(?:^|/)(?:site-packages|dist-packages|lib(?:64)?/python\d[\d.]*t?|torchinductor_\w+)/"
)
# PyTorch cuts the installation's folder from a path, so a library shows only by its package's name.
_LIBRARIES = """
    PIL accelerate apex boto3 botocore cv2 datasets deep_ep deepspeed diffusers einops fairscale fbgemm_gpu
    filelock flash_attn flashinfer fsspec functorch h5py huggingface_hub hydra lightning lightning_fabric
    lightning_utilities megatron mlflow nemo numpy nvtx omegaconf pandas peft pyarrow pytorch_lightning ray
    requests rich safetensors scipy sglang sklearn submitit sympy tensorboard timm tokenizers torch torchao
    torchaudio torchdata torchmetrics torchrec torchvision torchx torchx_prof tqdm transformer_engine
    transformers triton trl typing_extensions urllib3 vllm wandb webdataset wrapt xformers yaml
"""
_NOT_THE_PROGRAMS = frozenset([*_LIBRARIES.split(), *sys.stdlib_module_names, "sitecustomize"])


@functools.lru_cache(maxsize=4096)
def source_line(frame: str) -> str | None:
    """`jobs/train.py(42): save` becomes `train.py:42 in save`. None for libraries and built-ins."""
    if not (found := _FRAME.fullmatch(frame)):
        return None
    path, line, function = found.groups()
    is_library = path.partition("/")[0].removesuffix(".py") in _NOT_THE_PROGRAMS
    if is_library or _INSTALLED.search(path) or "/torchx_prof/agent/" in path:
        return None
    return f"{path.rpartition('/')[2]}:{line} in {function}"
