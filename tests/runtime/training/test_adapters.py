"""Adapters leave acdc for PEFT and onnxruntime, and come back."""

import copy
import json
from pathlib import Path

import language
import numpy as np
import onnxruntime as ort
import peft
import pytest
import torch

import acdc

IDS = torch.randint(3, 259, (6, 2, 7), generator=torch.Generator().manual_seed(0))
BATCHES = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in IDS]
TUNE = {"loss": "cross-entropy", "shift": True, "optimizer": "adamw", "lr": 0.01, "threads": 1}
LORA = {"lora": ["*.q_proj", "*.down_proj"], "rank": 4, "lora_alpha": 12}


def adapted(model, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=12, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings
    )
    (model := peft.get_peft_model(copy.deepcopy(model), config)).save_pretrained("start")
    return model


def assert_same_logits(path, model):
    np.testing.assert_allclose(language.run(path, IDS[0]), model(IDS[0]).logits.detach(), atol=2e-4)


def test_peft_loads_what_acdc_trained(llama):
    acdc.train(
        llama[0], BATCHES, "out/", adapters="out/peft", adapter_format="peft", **TUNE, **LORA
    )
    assert_same_logits(
        "out/model.onnx", peft.PeftModel.from_pretrained(copy.deepcopy(llama[1]), "out/peft")
    )
    assert (
        np.abs(
            language.run("out/model.onnx", IDS[0]) - language.run(llama[0] / "model.onnx", IDS[0])
        ).max()
        > 0.1
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 1}},
    ],
)
def test_pefts_adapter_is_merged_or_trained_further(llama, settings):
    model = adapted(llama[1], **settings)
    acdc.rewrite(llama[0] / "model.onnx", load="start").save("merged.onnx")
    assert_same_logits("merged.onnx", model)
    history = acdc.train(
        llama[0], BATCHES, "out/", load="start", adapters="end", adapter_format="peft", **TUNE
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], TUNE["lr"])
    for batch, found in zip(BATCHES, history.losses, strict=True):
        (loss := model(**batch).loss).backward()
        assert found == pytest.approx(loss.item(), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_logits(
        "out/model.onnx", peft.PeftModel.from_pretrained(copy.deepcopy(llama[1]), "end")
    )


def test_what_is_more_than_lora_is_refused(llama):
    adapted(llama[1], use_dora=True)
    with pytest.raises(acdc.Error, match="use_dora"):
        acdc.rewrite(llama[0] / "model.onnx", load="start")
    adapted(llama[1], modules_to_save=["norm"])
    with pytest.raises(acdc.Error, match="more than the adapters"):
        acdc.rewrite(llama[0] / "model.onnx", load="start")


@pytest.mark.parametrize(
    "setting",
    [
        {"init_lora_weights": "OLoRA"},
        {"init_lora_weights": "astra"},
        {"init_lora_weights": "pissa_niter_4"},
        {"kasa_config": {"beta": 0.1}},
        {"a_later_variant": True},
    ],
)
def test_only_settings_that_are_known_to_keep_the_base_are_read(llama, setting):
    adapted(llama[1])
    path = Path("start/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(acdc.Error, match=f"its '{next(iter(setting))}' is"):
        acdc.rewrite(llama[0] / "model.onnx", load="start")


def test_pefts_adapter_is_not_merged_twice(llama):
    adapted(llama[1])
    acdc.rewrite(llama[0] / "model.onnx", load="start").save("merged.onnx")
    with pytest.raises(acdc.Error, match="holds these adapters already"):
        acdc.rewrite("merged.onnx", load="start")


def test_another_models_adapter_is_refused(llama, bert):
    adapted(llama[1])
    with pytest.raises(acdc.Error, match="the model has 0 such layers"):
        acdc.rewrite(bert[0] / "model.onnx", load="start")


def test_onnxruntime_swaps_one_adapter_for_another(llama):
    for name, flags in (("a", {}), ("b", {"rank": 2, "lr": 0.03})):
        saved = {"adapters": f"{name}.onnx_adapter", "adapter_format": "onnxruntime"}
        acdc.train(llama[0], BATCHES, f"{name}.onnx", **saved, **TUNE | LORA | flags)
    acdc.train(llama[0], BATCHES, "merged.onnx", **TUNE | LORA | flags)
    options, adapter = ort.RunOptions(), ort.LoraAdapter()
    adapter.Load("b.onnx_adapter")
    options.add_active_adapter(adapter)
    wanted = language.run("merged.onnx", IDS[0])
    np.testing.assert_allclose(language.run("a.onnx", IDS[0], options), wanted, atol=2e-4)
    np.testing.assert_allclose(language.run("b.onnx", IDS[0]), wanted, atol=2e-4)
    assert np.abs(language.run("a.onnx", IDS[0]) - wanted).max() > 0.1


def test_acdcs_own_files_carry_the_scale(llama):
    kept = {"adapters": "adapters.safetensors", "checkpoint": "checkpoint.safetensors"}
    acdc.train(llama[0], BATCHES, "out.onnx", **kept, **TUNE, **LORA)
    for file in kept.values():
        acdc.rewrite(llama[0] / "model.onnx", load=file).save("merged.onnx")
        np.testing.assert_allclose(
            *(language.run(m, IDS[0]) for m in ("merged.onnx", "out.onnx")), atol=1e-5
        )


def test_a_folder_keeps_its_other_files_but_no_old_weights(llama, tmp_path):
    (source := Path("hub/onnx")).mkdir(parents=True)
    (source / "model.onnx").symlink_to(llama[0] / "model.onnx")
    for name in ("onnx/model_q4.onnx", "model.safetensors", "notes.txt", ".DS_Store"):
        Path("hub", name).write_text("old")
    Path("hub/config.json").write_text(json.dumps({}))
    history = acdc.train("hub", BATCHES, "hub/tuned", **TUNE, **LORA)
    found = sorted(p.relative_to("hub/tuned").as_posix() for p in Path("hub/tuned").rglob("*.*"))
    assert found == [".acdc-files.json", "config.json", "onnx/model.onnx"]
    assert "Left out 'model.safetensors', 'onnx/model_q4.onnx'" in history.warnings[-1]
    with pytest.raises(acdc.Error, match="own folder"):
        acdc.train("hub", BATCHES, "hub/", **TUNE, **LORA)


def test_the_plain_model_does_not_stay_beside_a_tuned_variant(llama):
    Path("hub").mkdir()
    (Path("hub/model_q4.onnx")).symlink_to(llama[0] / "model.onnx")
    for name in ("model.onnx", "model.onnx_data", "vision_encoder.onnx", "config.json"):
        Path("hub", name).write_text("{}")
    acdc.train("hub/model_q4.onnx", BATCHES, "tuned/", **TUNE, **LORA)
    found = sorted(path.name for path in Path("tuned").iterdir())
    assert found == [".acdc-files.json", "config.json", "model_q4.onnx", "vision_encoder.onnx"]
