"""Compressors, which make a tensor smaller, and their error feedback. Nothing here communicates."""

from lightning_distrain.compression.base import Compressor
from lightning_distrain.compression.feedback import ErrorFeedback, working_dtype
from lightning_distrain.compression.registry import (
    COMPRESSORS,
    build_compressor,
    built_in_compressor,
    default_compressor,
    describe_compressor,
    settings_of,
)
from lightning_distrain.compression.schedule import CompressionSchedule
from lightning_distrain.compression.threshold import ThresholdCompressor

__all__ = [
    "COMPRESSORS",
    "CompressionSchedule",
    "Compressor",
    "ErrorFeedback",
    "ThresholdCompressor",
    "build_compressor",
    "built_in_compressor",
    "default_compressor",
    "describe_compressor",
    "settings_of",
    "working_dtype",
]
