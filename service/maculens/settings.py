"""The service's settings, from `MACULENS_*` variables."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

from maculens.imaging.decoding import MAX_PIXELS
from maculens.inference.runtime import Device


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MACULENS_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    models: Path | None = None
    device: Device = "auto"
    threads: PositiveInt | None = None
    max_upload_mb: PositiveFloat = 100
    max_megapixels: PositiveFloat = MAX_PIXELS / 1e6
    max_queue: PositiveInt = 128
    max_queue_mb: PositiveFloat = 256
