"""fsspec's file systems, behind the core's storage interface."""

from __future__ import annotations

from typing import Any, Mapping

from .. import _core
from .._errors import MissingFrameworkError
from .address import Address
from .backend import Backend

# So that connections, and what a server was found to support, outlast one call.
_storages: dict[str, _core.Storage] = {}


def _file_system_class(protocol: str) -> Any:
    extra = "s3" if protocol in ("s3", "s3a") else "fsspec"
    try:
        import fsspec

        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        is_ours = extra == "s3" or error.name == "fsspec"
        advice = f"Run: pip install 'ckptstore[{extra}]'" if is_ours else str(error)
        message = f"{protocol}:// URLs need a package that is not installed. {advice}"
        raise MissingFrameworkError(message) from error
    except ValueError:
        raise ValueError(
            f"fsspec knows no URLs that start with {protocol}://. Check the spelling"
        ) from None


def open_url(url: str, storage_options: Mapping[str, Any]) -> tuple[str, _core.Storage]:
    """The URL as it may be shown, and the storage that takes it and the URLs below it."""
    address = Address.parse(url)
    kind = _file_system_class(address.protocol)

    from fsspec.utils import tokenize

    from .generic import GenericBackend

    token = tokenize(kind, address.private_root, sorted(storage_options.items()))
    if token not in _storages:
        backend: type[Backend] = GenericBackend
        if hasattr(kind, "call_s3"):
            from .s3 import S3Backend  # which needs botocore

            backend = S3Backend
        _storages[token] = _core.callback_storage(backend(kind, address, storage_options))
    return address.url, _storages[token]
