"""A random Idefics3 checkpoint, and chats with pictures, to compare with transformers. The oracle reads this too."""

import base64
import io
import json

import numpy as np
from PIL import Image

from tests.engine.family_cases import layer_norms
from tests.engine.pooling_cases import linears
from tests.engine.vocabularies import DEFINITIONS
from tests.regression.checkpoints import BASE, Case, within

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ADDED_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
_FIRST_ADDED_TOKEN = 262
# As in SmolVLM's first template, a content that is a string would be dropped without an error.
_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Idefics3Case(Case):
    @property
    def config(self):
        text = BASE | {"model_type": "llama", "vocab_size": 270, "max_position_embeddings": 1024}
        vision = {"hidden_size": 40, "intermediate_size": 53, "num_hidden_layers": 2, "num_attention_heads": 2}
        return {
            "model_type": "idefics3",
            "architectures": ["Idefics3ForConditionalGeneration"],
            "text_config": text,
            "vision_config": vision | {"image_size": 24, "patch_size": 4},
            "image_token_id": _FIRST_ADDED_TOKEN,
            "scale_factor": 2,
            "tie_word_embeddings": False,
            "pad_token_id": 0,
        } | self.settings

    def shapes(self):
        text = Case(settings=self.config["text_config"]).shapes()
        block = linears({f"self_attn.{name}_proj": (40, 40) for name in ("q", "k", "v", "out")})
        block |= linears({"mlp.fc1": (53, 40), "mlp.fc2": (40, 53)}) | layer_norms(40, "layer_norm1", "layer_norm2")
        tower = linears({"embeddings.patch_embedding": (40, 3, 4, 4)}) | layer_norms(40, "post_layernorm")
        tower |= {"embeddings.position_embedding.weight": (36, 40)}
        tower |= within("encoder.layers.0", block) | within("encoder.layers.1", block)
        shapes = {name.replace("model.", "model.text_model."): shape for name, shape in text.items()}
        return (
            shapes
            | within("model.vision_model", tower)
            | {"model.connector.modality_projection.proj.weight": (72, 160)}
        )

    def write(self, folder, tensors=None):
        super().write(folder, tensors)
        tokenizer = json.loads(DEFINITIONS["byte-level"])
        for token, content in enumerate(_ADDED_TOKENS, _FIRST_ADDED_TOKEN):
            tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token, "content": content})
        preprocessor = {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 24}, "resample": 1}
        preprocessor |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
        files = {
            "tokenizer.json": tokenizer,
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "pad_token": "<pad>",
                "bos_token": "<s>",
            },
            "chat_template.json": {"chat_template": _TEMPLATE},
            "preprocessor_config.json": preprocessor | {"image_processor_type": "Idefics3ImageProcessor"},
            "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 9},
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        return folder


IDEFICS3 = Idefics3Case("idefics3")


def noise(width, height, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8))


def drawing(width, height, colour, is_inside):
    """`is_inside` takes coordinates that run from -1 to 1 along the shorter side."""
    y, x = (np.mgrid[:height, :width] - np.array([height, width])[:, None, None] / 2) / (min(width, height) / 2)
    return Image.fromarray(np.where(is_inside(x, y)[..., None], colour, 255).astype(np.uint8))


def image_bytes(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user_message(*parts):
    """A part is a text, an image of Pillow's, or a dictionary that is kept as it is."""

    def convert(part):
        if isinstance(part, Image.Image):
            return image_part(data_url(image_bytes(part)))
        return {"type": "text", "text": part} if isinstance(part, str) else part

    return {"role": "user", "content": [convert(part) for part in parts]}


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


CHATS = {
    "text-only": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
    "wide": [user_message(noise(100, 37), "What is it?")],
    "tall-and-tiny": [user_message("Compare", noise(21, 130, 1), "with", noise(1, 1, 2))],
    "two-turns": [
        user_message(noise(300, 2, 3)),
        {"role": "assistant", "content": [{"type": "text", "text": "A line."}]},
        user_message(noise(64, 61, 4).convert("L"), "And this?"),
    ],
}


def real_chats():
    circle = drawing(400, 100, (220, 20, 20), lambda x, y: x * x + y * y < 0.6)
    stripes = drawing(150, 600, (20, 40, 200), lambda _, y: y % 1.6 < 0.8)
    triangle = drawing(320, 240, (20, 160, 40), lambda x, y: (y < 0.7) & (2 * abs(x) < y + 0.8))
    question = "Describe this picture in one sentence."
    pictures = {"circle": circle, "stripes": stripes, "triangle": triangle}
    return {name: [user_message(picture, question)] for name, picture in pictures.items()}
