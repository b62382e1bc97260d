"""The samples that train on preferences and recordings, on tiny models, beside PyTorch."""

import json
import runpy
import string
import sys
import warnings
from pathlib import Path

import language
import numpy as np
import pytest
import torch
import transformers
from scipy.io import wavfile
from tokenizers.pre_tokenizers import ByteLevel

import acdc

ROOT = Path(__file__).parents[1]
RATE = 16_000
SOUND = np.random.default_rng(0).integers(-9000, 9000, RATE // 4).astype(np.int16)


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """In this process, which has imported transformers already. It gives the losses."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / name), run_name="__main__")["history"].losses

    return run


def recorded(text):
    Path("clips").mkdir(exist_ok=True)
    wavfile.write("clips/a.wav", RATE, np.stack([SOUND, SOUND], 1))
    Path("clips/metadata.csv").write_text(f"file_name,text\na.wav,{text}\n", encoding="utf-8")
    return "clips/metadata.csv"


def assert_refusal_names(name, model, data):
    with pytest.raises(acdc.Error, match=name):
        acdc.train(model, data, "refused/", optimizer="sgd")


def test_dpo(sample, tmp_path):
    language.llama(folder := tmp_path / "llama")
    row = {"prompt": "Hi", "chosen": "Hello", "rejected": [{"role": "assistant", "content": "No"}]}
    Path("pairs.jsonl").write_text(json.dumps(row), encoding="utf-8")
    assert_refusal_names("samples/dpo.py", folder, "pairs.jsonl")
    command = ["samples/dpo.py", folder, "pairs.jsonl", "--lr", 0.002, "--beta", 0.3]
    sample(*command, "-o", "once/")
    first, second = sample(*command, "--epochs", 2)

    def likelihood(model, reply):
        prompt, encode = "<s>user\nHi</s>\n<s>assistant\n", language.tokenizer().encode
        ids, start = torch.tensor(encode(f"{prompt}{reply}</s>\n")), len(encode(prompt))
        logits = torch.tensor(language.run(f"{model}/model.onnx", ids[None].numpy())[0])
        return -torch.nn.functional.cross_entropy(
            logits[start - 1 : -1], ids[start:], reduction="sum"
        )

    chosen, rejected = (likelihood("once", x) - likelihood(folder, x) for x in ("Hello", "No"))
    wanted = -torch.nn.functional.logsigmoid(0.3 * (chosen - rejected)).item()
    # The first loss is the same for any model, so only the second shows the formula.
    assert [first, second] == pytest.approx([np.log(2), wanted], rel=1e-3)
    assert second < first - 0.01


def wav2vec2(folder):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    config = transformers.Wav2Vec2Config(
        vocab_size=len(letters),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        conv_dim=(8, 8),
        conv_kernel=(20, 10),
        conv_stride=(20, 10),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    model = language.shaken(transformers.Wav2Vec2ForCTC(config))
    config.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(letters)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    inputs = {"input_values": torch.ones(2, 999)}
    language.export(model, lambda f, **x: f(**x).logits, inputs, "logits", folder / "model.onnx")
    return model, letters


def test_ctc(sample, tmp_path):
    model, letters = wav2vec2(folder := tmp_path / "wav2vec2")
    assert_refusal_names("samples/ctc.py", folder, recorded("see all"))
    first, second = sample("samples/ctc.py", folder, recorded("see all"), "--epochs", 2)
    sound = torch.tensor((SOUND - SOUND.mean()) / SOUND.std(), dtype=torch.float32)
    frames = model(sound[None]).logits.log_softmax(-1).transpose(0, 1)
    labels = torch.tensor([[letters.index(x) for x in "SEE|ALL"]])
    wanted = torch.nn.functional.ctc_loss(frames, labels, [len(frames)], [7])
    assert first == pytest.approx(wanted.item(), rel=1e-4)
    assert second < first
    with pytest.raises(SystemExit, match="in the model's letters"):
        sample("samples/ctc.py", folder, recorded("4 all"), "-o", "other/")
    with pytest.raises(acdc.Error, match="too short for its text"):
        sample("samples/ctc.py", folder, recorded("a" * 15), "-o", "other/")


def whisper(folder):
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>"]
    special.append("<|notimestamps|>")
    vocabulary = {x: n for n, x in enumerate([*special, *sorted(ByteLevel.alphabet())])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary),
        d_model=16,
        max_source_positions=50,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{x}_token_id": 0 for x in ("pad", "bos", "eos")},
        **{f"{part}_{name}": x for part in ("encoder", "decoder") for name, x in sizes.items()},
    )
    model = language.shaken(transformers.WhisperForConditionalGeneration(config))
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    for part in (config, tokenizer, extractor):
        part.save_pretrained(folder)
    names = {"input_names": ["input_features"], "output_names": ["last_hidden_state"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.model.encoder,
            (torch.ones(2, 80, 100),),
            folder / "encoder_model.onnx",
            dynamo=False,
            dynamic_axes={"input_features": {0: "batch"}},
            **names,
        )

    def decode(forward, input_ids, encoder_hidden_states):
        given = {"encoder_outputs": (encoder_hidden_states,), "decoder_input_ids": input_ids}
        mask = torch.ones_like(input_ids)
        return forward(decoder_attention_mask=mask, use_cache=False, **given).logits

    inputs = {"input_ids": torch.full((2, 3), 5), "encoder_hidden_states": torch.ones(2, 50, 16)}
    language.export(model, decode, inputs, "logits", folder / "decoder_model.onnx")
    return model, vocabulary, extractor


def test_whisper(sample, tmp_path):
    model, vocabulary, extractor = whisper(folder := tmp_path / "whisper")
    assert_refusal_names("samples/whisper.py", folder, recorded("Hi"))
    flags = ["--language", "en", "--epochs", 2]
    first, second = sample("samples/whisper.py", folder, recorded("Hi"), *flags)
    said = ["<|en|>", "<|transcribe|>", "<|notimestamps|>", *"ĠHi", "<|endoftext|>"]
    heard = extractor(SOUND / 2**15, sampling_rate=RATE, return_tensors="pt")
    wanted = model(**heard, labels=torch.tensor([[vocabulary[x] for x in said]])).loss
    assert first == pytest.approx(wanted.item(), rel=1e-4)
    assert second < first
