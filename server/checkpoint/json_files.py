"""The JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.errors import ConfigError, first_line


def read_json(path: Path, kind: Any = dict[str, Any]) -> Any:
    try:
        # Python's reader, because transformers writes NaN and Infinity, and editors write BOMs and UTF-16.
        return msgspec.convert(json.loads(path.read_bytes()), kind, strict=False)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} ({first_line(error)}); repair it or download it again") from None
