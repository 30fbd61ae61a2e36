"""Decode a file into what vLLM's processors take, under --media-io-kwargs."""

from typing import Any

from vllm.config import ModelConfig
from vllm.multimodal.image import convert_image_mode
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, MediaDecodedBudget, VideoMediaIO
from vllm.multimodal.video import get_video_loader_backend_for_processor
from vllm.transformers_utils.processor import get_video_processor_cls_name

from app.media.images import decode_image
from app.media.items import MediaError, MediaFile


class MediaDecoder:
    """Audio and video go through vLLM's decoders, which have limits of their own."""

    def __init__(self, config: ModelConfig, info: Any, max_pixels: int) -> None:
        options = config.get_multimodal_config().media_io_kwargs
        self._max_pixels = max_pixels
        self._background = ImageMediaIO(**options.get("image", {})).rgba_background_color
        self._audio_options = options.get("audio", {})
        self._video_options = {}
        if info.allowed_mm_limits.get("video"):
            backend = get_video_loader_backend_for_processor(get_video_processor_cls_name(config))
            defaults = {"video_backend": backend, **info.get_video_frame_limits()}
            self._video_options = defaults | options.get("video", {})

    def decode(self, file: MediaFile) -> Any:
        if file.medium == "image":
            return convert_image_mode(decode_image(file.data, self._max_pixels), "RGB", self._background)
        budget = MediaDecodedBudget()
        try:
            if file.medium == "audio":
                return AudioMediaIO(decoded_budget=budget, **self._audio_options).load_bytes(file.data)
            frames = ImageMediaIO(decoded_budget=budget)
            return VideoMediaIO(frames, **self._video_options).load_bytes(file.data)
        # Each of the libraries behind them has exceptions of its own.
        except Exception as error:
            raise MediaError(f"could not be decoded as {file.medium}: {brief(error)}") from None


def brief(error: Exception) -> str:
    """Another library's message, fit for a client."""
    return " ".join(str(error).split())[:300] or type(error).__name__
