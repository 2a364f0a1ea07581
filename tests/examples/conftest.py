import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 384, "n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 64}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=1, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return str(folder)
