"""The two kinds of tokenizer.json that checkpoints ship, small enough for the random models."""

import json

SPECIAL = ("<pad>", "<s>", "</s>")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _definition(pieces, merges, *, byte_fallback=False, **stages):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    vocab = {piece: token for token, piece in enumerate([*SPECIAL, *pieces, *map("".join, merges)])}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": token, "content": piece, **flags} for token, piece in enumerate(SPECIAL)],
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, text],
                "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
            },
            "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": byte_fallback},
            **stages,
        }
    )


def _byte_level():
    """As GPT-2's. Token 3 + b is byte b, and one merge ends in the middle of a character."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = iter(range(256, 512))
    pieces = [chr(byte if byte in visible else next(hidden)) for byte in range(256)]
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return _definition(pieces, [["a", "b"], ["ab", "a"], ["b", pieces[0xE4]]], pre_tokenizer=stage, decoder=stage)


def _byte_fallback():
    """As SentencePiece's: a text's first space is dropped, so a token's text depends on its place."""
    mark = "\N{LOWER ONE EIGHTH BLOCK}"
    normalizers = [
        {"type": "Prepend", "prepend": mark},
        {"type": "Replace", "pattern": {"String": " "}, "content": mark},
    ]
    decoders = [
        {"type": "Replace", "pattern": {"String": mark}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return _definition(
        [*(f"<0x{byte:02X}>" for byte in range(256)), mark, "a", "b"],
        [[mark, "a"]],
        byte_fallback=True,
        normalizer={"type": "Sequence", "normalizers": normalizers},
        decoder={"type": "Sequence", "decoders": decoders},
    )


DEFINITIONS = {"byte-level": _byte_level(), "byte-fallback": _byte_fallback()}


def byte_tokens(data):
    return [len(SPECIAL) + byte for byte in data]


def write_tokenizer(folder):
    (folder / "tokenizer.json").write_text(DEFINITIONS["byte-level"])
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return folder
