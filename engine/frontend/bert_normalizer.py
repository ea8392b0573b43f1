"""Applies the settings of tokenizer_config.json that transformers prefers to those in a BERT's tokenizer.json."""

import json

from engine.config import JsonConfig

# From the keys of tokenizer_config.json to those of the normaliser in tokenizer.json.
_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def with_bert_settings(definition: str, config: JsonConfig) -> str:
    """Returns the text of tokenizer.json with those settings. The definition of another tokeniser is left as it is."""
    if config.values.get("tokenizer_class") not in ("BertTokenizer", "BertTokenizerFast"):
        return definition
    try:
        values = json.loads(definition)
    except ValueError:
        return definition  # loading it says what is wrong with it
    match values:
        case {"normalizer": {"type": "BertNormalizer"} as normalizer}:
            normalizer |= {name: config.flag(key) for key, name in _KEYS.items() if key in config}
    return json.dumps(values)
