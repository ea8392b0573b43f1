"""Embedding models and rerankers to compare with sentence-transformers. The oracle reads this file too."""

import json
from dataclasses import dataclass

from tests.engine.family_cases import layer_norms
from tests.engine.vocabularies import DEFINITIONS
from tests.regression.checkpoints import VOCAB, Case, within

QUERY = "What is the capital of Japan?"
TEXTS = (
    "Tokyo is the Capital of Japan.",
    "a",
    "Émoji 🙂 and 中文",
    " Bananas are yellow. ",
    "It goes on and on. " * 200,
)
REAL_EMBEDDING_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


class BertCase(Case):
    @property
    def config(self):
        sizes = {"vocab_size": VOCAB, "hidden_size": 72, "intermediate_size": 107, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 6, "max_position_embeddings": 90, "type_vocab_size": 2, "pad_token_id": 0}
        return {"model_type": self.family, "layer_norm_eps": 1e-3} | sizes | self.settings

    def shapes(self):
        config = self.config
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        tables = {"word": VOCAB, "position": config["max_position_embeddings"], "token_type": config["type_vocab_size"]}
        shapes = {f"embeddings.{name}_embeddings.weight": (rows, hidden) for name, rows in tables.items()}
        shapes |= layer_norms(hidden, "embeddings.LayerNorm")
        square = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
        block = linears(dict.fromkeys(square, (hidden, hidden)))
        block |= linears({"intermediate.dense": (inner, hidden), "output.dense": (hidden, inner)})
        block |= layer_norms(hidden, "attention.output.LayerNorm", "output.LayerNorm")
        for layer in range(config["num_hidden_layers"]):
            shapes |= within(f"encoder.layer.{layer}", block)
        pooler = linears({"pooler.dense": (hidden, hidden)})
        if "id2label" not in config:
            return shapes | pooler
        if self.family == "bert":
            return within("bert", shapes | pooler) | linears({"classifier": (1, hidden)})
        head = linears({"classifier.dense": (hidden, hidden), "classifier.out_proj": (1, hidden)})
        return within("roberta", shapes) | head


class HeadlessCase(Case):
    def shapes(self):
        return {name.removeprefix("model."): shape for name, shape in super().shapes().items() if "lm_head" not in name}


def linears(shapes):
    """Returns the shapes of a weight and a bias for each module."""
    biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


@dataclass(frozen=True)
class PoolingCase:
    model: Case
    mode_flag: str | None = None  # None leaves out the files of sentence-transformers
    normalize: bool = False
    lower_case: bool = False
    prompt: str = ""
    truncation_side: str = "right"

    @property
    def is_reranker(self):
        return "id2label" in self.model.config

    def write(self, folder):
        files = _tokenizer_files(has_token_types=self.model.family == "bert")
        files["tokenizer_config.json"]["truncation_side"] = self.truncation_side
        if self.mode_flag:
            normalize = {"2_Normalize": "Normalize"} if self.normalize else {}
            files["modules.json"] = _modules({"": "Transformer", "1_Pooling": "Pooling", **normalize})
            flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{self.mode_flag}": True}
            files["1_Pooling/config.json"] = {"word_embedding_dimension": 72, **flags}
            files["sentence_bert_config.json"] = {"max_seq_length": 70, "do_lower_case": self.lower_case}
        if self.prompt:
            files["config_sentence_transformers.json"] = {"prompts": {"own": self.prompt}, "default_prompt_name": "own"}
            if self.is_reranker:
                files["config_sentence_transformers.json"]["model_type"] = "CrossEncoder"
                files["modules.json"] = _modules({"": "Transformer"})
                files["sentence_bert_config.json"] = {"transformer_task": "sequence-classification"}
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        return self.model.write(folder)


def _modules(name_by_folder):
    return [
        {"idx": index, "name": str(index), "path": folder, "type": f"sentence_transformers.models.{name}"}
        for index, (folder, name) in enumerate(name_by_folder.items())
    ]


def _tokenizer_files(has_token_types):
    """One text is <s> A </s>. BERT's pair goes on with B </s> of token type 1, and RoBERTa's with </s> B </s>."""

    def piece(name, token_type=0):
        return {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": token_type}}

    definition = json.loads(DEFINITIONS["byte-level"])
    template = definition["post_processor"]
    template["special_tokens"]["</s>"] = {"id": "</s>", "ids": [2], "tokens": ["</s>"]}
    template["single"] = [piece("<s>"), piece("A"), piece("</s>")]
    second = [piece("B", 1), piece("</s>", 1)] if has_token_types else [piece("</s>"), piece("B"), piece("</s>")]
    template["pair"] = template["single"] + second
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_token_types]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "model_input_names": inputs}
    return {"tokenizer.json": definition, "tokenizer_config.json": config | {"model_max_length": 89}}


_BERT = BertCase("bert", {"architectures": ["BertModel"]})
_ROBERTA = BertCase("xlm-roberta", {"architectures": ["XLMRobertaModel"], "type_vocab_size": 1})
_ONE_LABEL = {"id2label": {"0": "relevance"}}
POOLING_CASES = {
    "bert-mean": PoolingCase(_BERT, "mean_tokens", normalize=True),
    "bert-max-lower-case": PoolingCase(_BERT.but(hidden_act="gelu_new"), "max_tokens", lower_case=True),
    "xlm-roberta-cls-prompt": PoolingCase(_ROBERTA, "cls_token", normalize=True, prompt="query: "),
    "bert-left-truncation": PoolingCase(_BERT, "cls_token", truncation_side="left"),
    "qwen3-last-token": PoolingCase(HeadlessCase("qwen3", {"head_dim": 16}), "lasttoken", normalize=True),
    "bert-reranker": PoolingCase(
        _BERT.but(architectures=["BertForSequenceClassification"], max_position_embeddings=89, **_ONE_LABEL)
    ),
    "reranker-prompt-left-truncation": PoolingCase(
        _BERT.but(architectures=["BertForSequenceClassification"], max_position_embeddings=89, **_ONE_LABEL),
        prompt="query: ",
        truncation_side="left",
    ),
    "xlm-roberta-reranker": PoolingCase(
        _ROBERTA.but(architectures=["XLMRobertaForSequenceClassification"], **_ONE_LABEL)
    ),
}
