"""A tiny model cut down to its first tokens. The rest of its vocabulary is most of a start and of a step."""

import json
import random
import shutil

from safetensors.numpy import load_file, save_file

VOCABULARY = 4096


def tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(20, VOCABULARY) for _ in range(count)]


def cut_down(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config, tokenizer = (
        json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json")
    )
    config["vocab_size"], pairs = VOCABULARY, tokenizer["model"]
    kept = pairs["vocab"] = {piece: token for piece, token in pairs["vocab"].items() if token < VOCABULARY}
    pairs["merges"] = [pair for pair in pairs["merges"] if {*pair, "".join(pair)} <= kept.keys()]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    weights = load_file(folder / "model.safetensors")
    rows = weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"][:VOCABULARY].copy()
    # These would end an answer, or have no text of their own. With small logits they are never chosen.
    special = {added["id"] for added in tokenizer["added_tokens"]}
    rows[[token for piece, token in kept.items() if token in special or not piece.lstrip("Ġ").isascii()]] *= (
        0.1
    )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
