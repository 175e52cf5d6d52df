"""StableHLO's portable artifacts, the one form whose compatibility it promises.

Only jaxlib has a serializer. Without it the text stands in, which MLIR's parser takes as well.
"""

import importlib
import importlib.util

# Of September 2024, so that older consumers can read it. It has every op that an export may hold.
_TARGET_VERSION = "1.7.1"
_DIALECT = "jaxlib.mlir.dialects.stablehlo"


def of_text(text: str) -> bytes:
    if importlib.util.find_spec("jaxlib") is None:
        return text.encode()
    serialize = importlib.import_module(_DIALECT).serialize_portable_artifact_str
    return bytes(serialize(text, _TARGET_VERSION))


def text_of(artifact: bytes) -> str:
    if importlib.util.find_spec("jaxlib") is None:
        raise RuntimeError("this export was saved without its text: install jaxlib to make that")
    with importlib.import_module("jaxlib.mlir.ir").Context() as context:
        dialect = importlib.import_module(_DIALECT)
        dialect.register_dialect(context)
        return str(dialect.deserialize_portable_artifact(context, artifact))
