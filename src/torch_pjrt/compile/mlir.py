"""Spells attributes, and splices the functions of other StableHLO modules into a program."""

import hashlib
import re
import struct
from collections.abc import Mapping


def attribute(value: object) -> str:
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        is_plain = re.compile(rb"[ !#-\[\]-~]").fullmatch
        return '"' + "".join(chr(b) if is_plain(bytes([b])) else f"\\{b:02X}" for b in data) + '"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{attribute(k)} = {attribute(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        literals = [_literal(each) for each in value]
        kind = literals[0][1] if literals else "i64"
        return f"dense<[{', '.join(text for text, _ in literals)}]> : tensor<{len(value)}x{kind}>"
    text, kind = _literal(value)
    return text if kind == "i1" else f"{text} : {kind}"


def _literal(value: object) -> tuple[str, str]:
    if isinstance(value, bool):
        return str(value).lower(), "i1"
    if isinstance(value, int):
        return str(value), "i64"
    if not isinstance(value, float):
        raise ValueError(f"expected a string, a number or a list as an attribute, got {value!r}")
    return f"0x{struct.pack('>f', value).hex().upper()}", "f32"


def private_functions(module: str) -> tuple[str, str]:
    """The new symbol of `main`, and all the functions under names that no other module has."""
    functions = module[module.index("func.func") : module.rindex("}")]
    suffix = hashlib.blake2b(functions.encode(), digest_size=8).hexdigest()
    names = set(re.findall(r"func\.func [a-z ]*@([\w.]+)", functions))
    functions = re.sub(
        r"@([\w.]+)", lambda m: f"{m[0]}_{suffix}" if m[1] in names else m[0], functions
    )
    return f"@main_{suffix}", re.sub(r"func\.func (public )?@", "func.func private @", functions)
