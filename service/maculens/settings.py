"""The service's settings, from `MACULENS_*` variables."""

import ipaddress
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    FilePath,
    HttpUrl,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from maculens.bundle.runtime import Device
from maculens.imaging.source import Limits


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MACULENS_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    root_path: str = ""
    api_keys: SecretStr = SecretStr("")
    gateway_auth: bool = False

    models: str | Path | None = None
    device: Device = "auto"
    threads: PositiveInt | None = None
    workers: PositiveInt | None = None

    max_upload_mb: PositiveFloat = Limits.image_bytes / 1e6
    max_megapixels: PositiveFloat = Limits.image_pixels / 1e6
    max_volume_mb: PositiveFloat = Limits.volume_bytes / 1e6
    max_frames: PositiveInt = Limits.frames
    max_queue: PositiveInt = 128
    max_queue_mb: PositiveFloat = 256
    max_queue_work: PositiveInt = 2048
    idle_seconds: PositiveFloat = 30

    pacs_url: HttpUrl | None = None
    pacs_username: str | None = None
    pacs_password: SecretStr = SecretStr("")
    pacs_token: SecretStr | None = None
    pacs_token_file: FilePath | None = None
    pacs_ca: FilePath | None = None
    pacs_timeout: PositiveFloat = 30
    pacs_attempts: Annotated[int, Field(ge=1, le=10)] = 3

    archive_aet: Annotated[str, Field(max_length=16)] | None = None
    archive_host: str | None = None
    archive_port: int = Field(default=104, ge=1, le=65535)

    @property
    def keys(self) -> list[str]:
        return self.api_keys.get_secret_value().replace(",", " ").split()

    @property
    def pacs_root(self) -> str:
        """Ending in a slash, and without any password that was written into it."""
        url = urlsplit(str(self.pacs_url))
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}/"

    @property
    def limits(self) -> Limits:
        return Limits(
            image_bytes=int(self.max_upload_mb * 1e6),
            image_pixels=int(self.max_megapixels * 1e6),
            volume_bytes=int(self.max_volume_mb * 1e6),
            frames=self.max_frames,
        )

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if not (self.keys or self.gateway_auth or _is_loopback(self.host)):
            raise ValueError(
                "an address other than loopback needs MACULENS_API_KEYS, "
                "or MACULENS_GATEWAY_AUTH=true if a gateway in front authenticates"
            )
        if bool(self.archive_aet) != bool(self.archive_host):
            raise ValueError("an archive needs both MACULENS_ARCHIVE_AET and MACULENS_ARCHIVE_HOST")
        return self


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
