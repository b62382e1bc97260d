"""A small BERT with each of transformers' heads, exported into a folder."""

import warnings

import language
import torch
import transformers

TOKENIZER = language.tokenizer(
    mask_token="<mask>", model_input_names=["input_ids", "token_type_ids", "attention_mask"]
)


def bert(folder, task="Model", outputs=("logits",), **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=260, num_hidden_layers=1, **sizes, **settings)
    model = language.shaken(getattr(transformers, f"Bert{task}")(config))
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    inputs = language.tokens() | {"token_type_ids": torch.zeros(2, 5, dtype=torch.int64)}
    forward = model.forward
    model.forward = lambda *x: forward(**dict(zip(inputs, x, strict=True)))[: len(outputs)]
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    axes |= {name: {0: "batch", 1: "length"} for name in outputs}
    axes |= {"logits": {0: "batch"}} if "Sequence" in task else {}
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": axes}
        torch.onnx.export(model, (*inputs.values(),), f"{folder}/model.onnx", dynamo=False, **names)
    del model.forward
    return model.eval()


def classes(*names):
    return {"id2label": dict(enumerate(names))}


def encoded(*texts, **settings):
    given = {"padding": True, "return_tensors": "pt", "return_token_type_ids": True}
    return TOKENIZER(*map(list, texts), **given, **settings)
