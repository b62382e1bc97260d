"""The positions that `acdc train` makes up are those that transformers would."""

import language
import pytest
import torch
import transformers

import acdc


def test_robertas_positions_start_behind_its_padding(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.RobertaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    model = language.shaken(transformers.RobertaModel(config, add_pooling_layer=False))
    config.save_pretrained(tmp_path)
    example = language.tokens() | {"position_ids": torch.arange(5).repeat(2, 1)}
    language.export(model, lambda f, **x: f(**x)[0], example, "states", tmp_path / "model.onnx")
    ids = torch.tensor([[5, 6, 7, 1, 1], [1, 8, 9, 10, 11]])
    text = {"input_ids": ids, "attention_mask": (ids != config.pad_token_id).long()}
    theirs = model(**text)[0].detach()
    data = [text | {"target": theirs + 0.1}]
    history = acdc.train(tmp_path, data, "out.onnx", loss="mse", optimizer="sgd")
    assert history.losses[0] == pytest.approx(0.1**2, rel=1e-3)
