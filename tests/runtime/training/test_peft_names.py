"""PEFT finds each adapter that acdc writes, and acdc each of PEFT's, whatever the exporter did."""

import copy
import json
import runpy
import shutil
import sys
from pathlib import Path

import language
import numpy as np
import onnxruntime as ort
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import acdc

IDS = torch.randint(3, 259, (2, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.ones_like(IDS)
TEXT = {"input_ids": IDS, "attention_mask": MASK}
WRITE = {"optimizer": "adam", "lr": 0.02, "epochs": 2, "rank": 2, "lora_alpha": 6, "threads": 1}
WRITE |= {"adapters": "peft", "adapter_format": "peft"}
NEXT_TOKEN = {"loss": "cross-entropy", "shift": True}
SIZES = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1, "max_position_embeddings": 64}


def with_adapters(model):
    """Every array of the file has reached it, and none of its adapters lacks one."""
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model), "peft")
    taken = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    assert taken.keys() == safetensors.numpy.load_file("peft/adapter_model.safetensors").keys()
    return adapted


def run(path, **feeds):
    session = ort.InferenceSession(path)
    caches = (x for x in session.get_inputs() if x.name.startswith("past"))
    empty = {x.name: np.zeros((2, x.shape[1], 0, 16), "f") for x in caches}
    feeds = empty | {name: np.asarray(x) for name, x in feeds.items()}
    return session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})[0]


def assert_same(found, wanted):
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-3)


def whisper(folder):
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in halves.items()},
        **{f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=259,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=5,
    )
    model = language.shaken(transformers.WhisperForConditionalGeneration(config))
    config.save_pretrained(folder)
    sound, encoder = {"input_features": torch.ones(2, 4, 10)}, folder / "encoder_model.onnx"
    language.export(model.get_encoder(), lambda f, **x: f(**x)[0], sound, "states", encoder)

    def decode(forward, input_ids, encoder_hidden_states):
        given = {"encoder_outputs": (encoder_hidden_states,), "decoder_input_ids": input_ids}
        return forward(decoder_attention_mask=input_ids * 0 + 1, use_cache=False, **given).logits

    inputs = {"input_ids": IDS, "encoder_hidden_states": torch.ones(2, 5, 16)}
    language.export(model, decode, inputs, "logits", folder / "decoder_model.onnx")
    return folder, model


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_an_encoder_keeps_its_adapters(kind, request):
    folder, model = request.getfixturevalue(kind) if kind == "t5" else whisper(Path(kind))
    source = TEXT if kind == "t5" else {"input_features": torch.randn(2, 4, 10)}
    data, fit = [source | {"labels": IDS}], WRITE | {"loss": "cross-entropy", "lora": "*"}
    acdc.train(folder, data, "out/", **fit)
    wanted = with_adapters(model)(**source, decoder_input_ids=IDS).logits
    acdc.train(folder, data, "again/", load="peft", **fit | {"lr": 1e-9, "adapters": "copy"})
    for out in ("out", "again"):
        states = run(f"{out}/encoder_model.onnx", **source)
        given = {"encoder_hidden_states": states, "encoder_attention_mask": MASK}
        assert_same(run(f"{out}/decoder_model.onnx", input_ids=IDS, **given), wanted)
    with pytest.raises(acdc.Error, match="holds these adapters already"):
        acdc.train("out", data, "twice/", load="peft", **fit | {"adapters": "twice/peft"})


def test_an_encoder_alone_is_not_taken_for_the_whole_model(t5):
    encoder, data = t5[0] / "encoder_model.onnx", [TEXT | {"target": torch.ones(2, 7, 16)}]
    with pytest.raises(acdc.Error, match="where its encoder or decoder lies"):
        acdc.train(encoder, data, "out.onnx", loss="mse", lora="*", **WRITE)
    config = peft.LoraConfig(target_modules=["SelfAttention.q"])
    peft.get_peft_model(copy.deepcopy(t5[1]), config).save_pretrained("both")
    with pytest.raises(acdc.Error, match="and another module"):
        acdc.rewrite(encoder, load="both")


class Transformer(torch.nn.Module):
    """As in sentence-transformers."""

    def __init__(self, model):
        super().__init__()
        self.auto_model = model

    def forward(self, features):
        return self.auto_model(**features)[0].mean(1)


def test_sentence_transformers_wrapper_is_no_part_of_a_name(bert):
    whole = torch.nn.Sequential(Transformer(bert[1]), torch.nn.Linear(16, 4))
    language.export(whole, lambda f, **x: f(x), TEXT, "sentence_embedding", "model.onnx")
    data, fit = [TEXT | {"target": torch.ones(2, 4)}], WRITE | {"loss": "mse"}
    with pytest.raises(acdc.Error, match="the one module in PyTorch that '1' is"):
        acdc.train("model.onnx", data, "out.onnx", lora="*", **fit)
    acdc.train("model.onnx", data, "out.onnx", lora=["*.query", "*.dense"], **fit)
    acdc.rewrite("model.onnx", load="peft").save("again.onnx")
    for out in ("out.onnx", "again.onnx"):
        assert_same(run(out, **TEXT), whole[1](with_adapters(bert[1])(**TEXT)[0].mean(1)))


def test_a_new_head_is_no_module(bert):
    data = [TEXT | {"target": torch.tensor([0, 1])}]
    with pytest.raises(acdc.Error, match="the one module in PyTorch that 'head' is"):
        acdc.train(bert[0], data, "out.onnx", head=2, loss="cross-entropy", lora="*", **WRITE)


def test_a_module_that_is_never_called_is_part_of_a_name():
    config = transformers.OPTConfig(**SIZES, ffn_dim=24)  # it calls self.model.decoder
    model = language.shaken(transformers.OPTForCausalLM(config))
    language.export(model, lambda f, **x: f(**x, use_cache=False)[0], TEXT, "logits", "model.onnx")
    acdc.train("model.onnx", [TEXT | {"labels": IDS}], "out.onnx", lora="*", **WRITE, **NEXT_TOKEN)
    assert_same(run("out.onnx", **TEXT), with_adapters(model)(**TEXT).logits)


def built_by_genai(kind, monkeypatch, *options):
    sizes = SIZES | {
        "intermediate_size": 24,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 1.0,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, original_max_position_embeddings=64)
    model = language.shaken(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained("source")
    language.tokenizer().save_pretrained("source")
    command = "builder -i source -o built -p fp32 -e cpu -c cache --extra_options hf_token=false"
    monkeypatch.setattr(sys, "argv", [*command.split(), *options])
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "option", "ours", "theirs"),
    [
        ("phi3", "fuse_qkv=true", "*", ["qkv_proj", "gate_up_proj"]),
        ("phi3", "fuse_qkv=false", ["*.q_proj", "*.v_proj", "*.up_proj"], ["qkv_proj"]),
        ("llama", "fuse_mlp_gate_up=true", "*", ["q_proj", "v_proj", "up_proj"]),
        ("phi", "fuse_qkv=true", "*", ["k_proj", "dense", "fc1"]),
    ],
)
def test_genais_layers_are_regrouped_into_pytorchs(kind, option, ours, theirs, monkeypatch):
    model = built_by_genai(kind, monkeypatch, option)
    acdc.train("built", [TEXT | {"labels": IDS}], "out/", lora=ours, **WRITE, **NEXT_TOKEN)
    assert_same(run("out/model.onnx", **TEXT), with_adapters(model)(**TEXT).logits)
    with pytest.raises(acdc.Error, match="holds these adapters already"):
        acdc.rewrite("out/model.onnx", load="peft")

    config = peft.LoraConfig(
        r=2, target_modules=theirs, init_lora_weights=False, alpha_pattern={"v_proj": 3}
    )
    (adapted := peft.get_peft_model(model, config)).save_pretrained("theirs")
    acdc.rewrite("built/model.onnx", load="theirs").save("merged.onnx")
    assert_same(run("merged.onnx", **TEXT), adapted(**TEXT).logits)


@pytest.mark.filterwarnings("ignore")
def test_genais_names_are_not_guessed_for_an_unknown_architecture(monkeypatch):
    built_by_genai("llama", monkeypatch)
    config = json.loads((path := Path("built/genai_config.json")).read_text())
    config["model"]["type"] = "chatglm"
    path.write_text(json.dumps(config))
    shutil.copytree("built", "bare", ignore=shutil.ignore_patterns(path.name))
    for folder, reason in (("built", "those of 'chatglm'"), ("bare", "Put that file beside")):
        with pytest.raises(acdc.Error, match=reason):
            acdc.train(folder, [TEXT | {"labels": IDS}], "out/", lora="*", **WRITE, **NEXT_TOKEN)
