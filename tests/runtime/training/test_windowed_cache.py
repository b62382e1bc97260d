"""onnxruntime-genai gives Gemma 2 a cache of one window's size."""

import runpy
import sys
from pathlib import Path

import language
import pytest
import torch
import transformers

import acdc


@pytest.mark.filterwarnings("ignore")
def test_padded_rows_longer_than_the_window_have_pytorchs_loss(monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attn_implementation": "eager"}
    config = transformers.Gemma2Config(vocab_size=259, sliding_window=3, **sizes, **heads)
    model = language.shaken(transformers.Gemma2ForCausalLM(config))
    model.save_pretrained("source")
    language.tokenizer().save_pretrained("source")
    command = "builder -i source -o built -p fp32 -e cpu -c cache --extra_options hf_token=false"
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    ids, mask = torch.randint(3, 259, (2, 8)), (torch.arange(8) < torch.tensor([[8], [5]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    fit = {"loss": "cross-entropy", "shift": True, "optimizer": "adam", "lr": 0.01, "epochs": 2}
    history = acdc.train("built", [batch], "out/", validation=[batch], lora="*_proj", **fit)
    assert history.losses[0] == pytest.approx(model(**batch).loss.item(), rel=1e-4)
    assert history.losses[1] < history.losses[0]
    assert b"sliding_window_cache" in Path("out/model.onnx").read_bytes()
