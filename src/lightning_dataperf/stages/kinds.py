"""Which ops count as matmul or convolution, by the words of their names in torch or in a vendor's profiler."""

import functools
import re

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_MATMUL_CONV = re.compile(
    r"\b(q?(de)?conv(olution|transpose)?|q?(bi)?linear|mat ?mul|(add|badd)?b?mm|(add)?mv|\w*gem[mv]|(tensor|v)?dot"
    r"|fully connected|inner product|attention|attn|sdpa|f?mha|flash|rnn|triton tem)\b"
)
_LOOKS_ALIKE = re.compile(r"\b(upsample|interpolate|resize|softmax|prepack|reorder|mask|triton (poi|per|red))\b")


@functools.lru_cache(4096)
def is_matmul_conv(op: str) -> bool:
    """Of a node's path, as in `/backbone/conv1/Relu`, only the last part is the op."""
    words = " ".join(_WORDS.findall(op.rpartition("/")[2]) or _WORDS.findall(op)).lower()
    return words in ("dense", "einsum") or (bool(_MATMUL_CONV.search(words)) and not _LOOKS_ALIKE.search(words))
