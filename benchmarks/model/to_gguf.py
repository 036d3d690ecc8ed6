"""Convert a SmolLM3 model to GGUF without PyTorch. Usage: to_gguf.py REPOSITORY OUT.gguf"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

SETTINGS = ("config.json", "tokenizer.json")
TEMPLATE = "chat_template.jinja"
WEIGHTS = "model*.safetensors"


def describe(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_name("SmolLM3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)


def add_tokenizer(writer: gguf.GGUFWriter, config: dict, tokenizer: dict, template: str) -> None:
    added = tokenizer["added_tokens"]
    tokens = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    tokens |= {token["id"]: token["content"] for token in added}
    kinds = {
        token["id"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in added
    }
    numbers = range(config["vocab_size"])
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smaug-bpe")
    writer.add_token_list([tokens[number] for number in numbers])
    writer.add_token_types([int(kinds.get(number, gguf.TokenType.NORMAL)) for number in numbers])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def add_weights(writer: gguf.GGUFWriter, config: dict, path: Path) -> None:
    raw = np.memmap(path, np.uint8, "r")
    start = 8 + int(raw[:8].view("<u8")[0])
    header = json.loads(bytes(raw[8:start]))
    header.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.SMOLLM3, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}, and only BF16 weights can be converted.")
        first, end = (start + offset for offset in entry["data_offsets"])
        # A bfloat16 is the upper half of a float32.
        tensor = np.asarray(raw[first:end]).view("<u2").astype("<u4") << 16
        tensor = tensor.view("<f4").reshape(entry["shape"])
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring dimensions, where Hugging Face rotates the two halves.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        stored = tensor if tensor.ndim == 1 else tensor.astype(np.float16)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)


def main(repository: str, out: str) -> None:
    folder = Path(snapshot_download(repository, allow_patterns=[*SETTINGS, TEMPLATE, WEIGHTS]))
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in SETTINGS)
    writer = gguf.GGUFWriter(out, "smollm3")
    describe(writer, config)
    add_tokenizer(writer, config, tokenizer, (folder / TEMPLATE).read_text(encoding="utf-8"))
    for shard in sorted(folder.glob(WEIGHTS)):
        add_weights(writer, config, shard)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
