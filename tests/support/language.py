"""Small language models with random weights, exported into folders as optimum writes them."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnxruntime as ort
import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tokenizer(**special):
    """A token for each byte, so that a test can read them."""
    levels = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {c: n for n, c in enumerate(["<pad>", "</s>", "<s>", *sorted(levels.alphabet())])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.pre_tokenizer = levels(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    ends = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **ends, **special)


def export(module, call, inputs, output, path):
    """`call(module, **inputs)` gives the one output. The layers keep their names."""
    forward = module.forward
    module.forward = lambda *values: call(forward, **dict(zip(inputs, values, strict=True)))
    axes = {name: {0: "batch", 1: f"{name}_length"} for name in (*inputs, output)}
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": [output], "dynamic_axes": axes}
        torch.onnx.export(module.eval(), (*inputs.values(),), path, dynamo=False, **names)
    del module.forward


def shaken(model):
    """An exporter would merge the weights that start equal."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) / 4 + (weight.ndim == 1)
    return model.eval()


def tokens(length=5):
    ids, mask = torch.full((2, length), 5), torch.ones(2, length, dtype=torch.int64)
    mask[0, -1] = 0
    return {"input_ids": ids, "attention_mask": mask}


def llama(folder):
    config = transformers.LlamaConfig(
        vocab_size=259,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=96,
    )
    model = shaken(transformers.LlamaForCausalLM(config))
    config.save_pretrained(folder)
    tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    inputs = tokens() | {"position_ids": torch.arange(5).repeat(2, 1)}
    export(
        model,
        lambda f, **x: f(**x, use_cache=False).logits,
        inputs,
        "logits",
        folder / "model.onnx",
    )
    return model


def gpt2(folder):
    """Its tied embedding is in the file twice."""
    config = transformers.GPT2Config(vocab_size=259, n_embd=16, n_layer=1, n_head=2, n_positions=32)
    model = shaken(transformers.GPT2LMHeadModel(config))
    config.architectures = ["GPT2LMHeadModel"]
    config.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    path = folder / "model.onnx"
    export(model, lambda f, **x: f(**x, use_cache=False).logits, tokens(), "logits", path)
    return model


def bert(folder):
    config = transformers.BertConfig(
        vocab_size=260,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = shaken(transformers.BertModel(config, add_pooling_layer=False))
    config.save_pretrained(folder)
    tokenizer(mask_token="<mask>").save_pretrained(folder)
    inputs = tokens() | {"token_type_ids": torch.zeros(2, 5, dtype=torch.int64)}
    export(model, lambda f, **x: f(**x)[0], inputs, "last_hidden_state", folder / "model.onnx")
    return model


def t5(folder):
    config = transformers.T5Config(
        vocab_size=259,
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = shaken(transformers.T5ForConditionalGeneration(config))
    config.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    encoder = folder / "encoder_model.onnx"
    export(model.encoder, lambda f, **x: f(**x)[0], tokens(), "last_hidden_state", encoder)

    def decode(forward, input_ids, encoder_attention_mask, encoder_hidden_states):
        given = {"encoder_outputs": (encoder_hidden_states,), "decoder_input_ids": input_ids}
        return forward(attention_mask=encoder_attention_mask, use_cache=False, **given).logits

    inputs = {
        "input_ids": tokens(3)["input_ids"],
        "encoder_attention_mask": tokens()["attention_mask"],
        "encoder_hidden_states": torch.ones(2, 5, 16),
    }
    export(model, decode, inputs, "logits", folder / "decoder_model.onnx")
    return model


def run(path, ids, options=None, **others):
    """The first output, for rows without padding."""
    ids, session = np.array(ids), ort.InferenceSession(path)
    known = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
    known |= {"position_ids": 0 * ids + np.arange(ids.shape[1])} | others
    return session.run(None, {x.name: known[x.name] for x in session.get_inputs()}, options)[0]


def lines(rows, name="data.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return name
