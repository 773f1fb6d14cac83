"""Every model here is a local folder or is built into timm, so nothing is fetched."""

import pytest
import torch
import transformers

from burnish import BurnishError
from burnish.formats.hubs import Sizing, load

CPU = torch.device("cpu")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WHISPER = {"d_model": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 20}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(vocab_size=50, architectures=["LlamaForCausalLM"], **SMALL),
    "bert": lambda: transformers.BertConfig(vocab_size=50, max_position_embeddings=40, **SMALL),
    "t5": lambda: transformers.T5Config(vocab_size=50, d_model=16, d_ff=32, num_layers=1, num_heads=2),
    "vit": lambda: transformers.ViTConfig(image_size=32, **SMALL),
    "resnet": lambda: transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]),
    "whisper": lambda: transformers.WhisperConfig(encoder_layers=1, decoder_layers=1, **WHISPER),
    "wav2vec2": lambda: transformers.Wav2Vec2Config(conv_dim=[4] * 7, **SMALL),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_alone_gives_a_model_that_takes_its_call(name, tmp_path):
    CONFIGS[name]().save_pretrained(tmp_path)
    model, (args, kwargs) = load(f"hf:{tmp_path}", CPU, Sizing(random_weights=True, dtype="bf16", batch=3))
    output = model(*args, **kwargs)[0]
    assert not model.training and len(output) == 3 and output.dtype is torch.bfloat16


def test_a_folders_weights_and_dtype_are_used(tmp_path):
    saved = transformers.LlamaForCausalLM(CONFIGS["llama"]()).half()
    saved.save_pretrained(tmp_path)
    model, (_, kwargs) = load(f"hf:{tmp_path}", CPU, Sizing(tokens=7))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert kwargs["input_ids"].shape == (1, 7)


def test_a_model_of_timm_by_name_and_from_a_folder(tmp_path):
    from timm.models import save_for_hf

    drawn, (args, _) = load("timm:test_resnet", CPU, Sizing(random_weights=True, batch=2))
    torch.nn.init.ones_(drawn.fc.bias)
    save_for_hf(drawn, tmp_path, safe_serialization=True)
    model, _ = load(f"timm:{tmp_path}", CPU, Sizing())
    assert args[0].shape == (2, 3, 160, 160) and torch.equal(model(*args), drawn(*args))


@pytest.mark.parametrize(
    ("target", "sizing", "message"),
    [
        ("hf:", {}, "lacks a name"),
        ("hf:{}", {}, "Cannot load hf:.*model.safetensors"),
        ("hf:{}/missing", {}, "Cannot load hf:.*missing"),
        ("hf:{}", {"random_weights": True, "tokens": 41}, "at most 40"),
        ("hf:{}", {"dtype": "int8"}, "fp32, fp16, bf16, not 'int8'"),
        ("timm:no_such_net", {}, "Unknown model"),
        ("timm:resnet18", {"tokens": 4}, "takes no tokens"),
    ],
)
def test_bad_input_names_its_cause(target, sizing, message, tmp_path):
    CONFIGS["bert"]().save_pretrained(tmp_path)
    with pytest.raises(BurnishError, match=message):
        load(target.format(tmp_path), CPU, Sizing(**sizing))
