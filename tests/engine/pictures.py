"""A tiny seeded model that sees images, LoRA adapters for it, and its answers according to `transformers`."""

import base64
import io
import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests import models

SIDE, PATCH, IMAGE, RANK = 32, 8, "<|endoftext|>", 8
ARGS = ("--model-impl", "transformers")  # vLLM's own LLaVA needs torchvision
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '" + IMAGE + "' }}"
    "{% endfor %}{% endfor %}"
)


def make(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(models.TOKENIZER)
    _, kind, text = models.TINY["six-heads"]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=SIDE, patch_size=PATCH, **sizes),
        text_config=transformers.AutoConfig.for_model(kind, **{**text, "tie_word_embeddings": False}),
        image_token_index=tokenizer.convert_tokens_to_ids(IMAGE),
        image_seq_length=(SIDE // PATCH) ** 2,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    crop = {"size": {"shortest_edge": SIDE}, "crop_size": {"height": SIDE, "width": SIDE}}
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(**crop),
        tokenizer,
        patch_size=PATCH,
        vision_feature_select_strategy="default",
        chat_template=TEMPLATE,
        image_token=IMAGE,
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    return str(folder)


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8))


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def write_adapter(folder, seed):
    """On V of every layer, so that it changes the cache."""
    _, _, text = models.TINY["six-heads"]
    generator, weights = torch.Generator().manual_seed(seed), {}
    shapes = {"A": (RANK, text["hidden_size"]), "B": (text["num_key_value_heads"] * text["head_dim"], RANK)}
    for layer in range(text["num_hidden_layers"]):
        for half, shape in shapes.items():
            name = f"base_model.model.model.language_model.layers.{layer}.self_attn.v_proj.lora_{half}.weight"
            weights[name] = torch.randn(shape, generator=generator) * 0.2
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").unlink(missing_ok=True)  # an engine may have the old one mapped
    save_file(weights, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": RANK,
        "lora_alpha": RANK,
        "target_modules": ["v_proj"],
        "bias": "none",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def logprobs(folder, text, image, adapter=None):
    """Of the token that follows the image and the text."""
    import transformers

    model = transformers.LlavaForConditionalGeneration.from_pretrained(folder, dtype="float32").eval()
    inputs = transformers.AutoProcessor.from_pretrained(folder)(image, IMAGE + text, return_tensors="pt")
    weights = load_file(adapter / "adapter_model.safetensors") if adapter else {}
    with torch.no_grad():
        for name in (name for name in weights if "lora_A" in name):
            module = model.get_submodule(name.removeprefix("base_model.model.").partition(".lora_A")[0])
            module.weight += weights[name.replace("lora_A", "lora_B")] @ weights[name]
        return model(**inputs).logits[0, -1].log_softmax(-1)
