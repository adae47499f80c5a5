"""Hugging Face models that are loaded, run and saved under a mesh."""

import pytest
import torch
from tensors.programs import check_as_local

from monarch_hpc._testing import mock_mesh


@pytest.fixture(scope="module")
def transformers(engine):
    with engine.activate():
        import transformers

        assert transformers.LlamaModel  # It imports its parts on first use.
    return transformers


@pytest.fixture(scope="module")
def folder(transformers, tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def test_a_model_loads_trains_and_saves(engine, transformers, folder, tmp_path):
    def program():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        tokens = torch.tensor([[3, 9, 4, 7]])
        model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.save_pretrained(tmp_path)
        is_tied = model.lm_head.weight is model.model.embed_tokens.weight
        return dict(model.named_buffers()), is_tied, (tmp_path / "model.safetensors").read_bytes()

    check_as_local(engine, program)


def test_missing_weights_start_as_they_do_locally(engine, transformers, folder):
    def program():
        torch.rand(3)
        model, report = transformers.LlamaForSequenceClassification.from_pretrained(folder, output_loading_info=True)
        return model.score.weight, report["missing_keys"], torch.rand(3)

    check_as_local(engine, program)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 8, "top_p": 0.9}, {"num_beams": 2}])
def test_generate(engine, transformers, folder, options):
    def program():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model.generate(torch.tensor([[3, 9], [4, 7]]), max_new_tokens=3, pad_token_id=0, **options)

    check_as_local(engine, program)


def test_a_device_map_names_the_workers_one_device(transformers, folder):
    with mock_mesh(1, 1).activate():
        model = transformers.AutoModel.from_pretrained(folder, device_map="cuda")
        assert all(tensor.is_cuda for tensor in [*model.parameters(), *model.buffers()])
        with pytest.raises(NotImplementedError, match="device_map"):
            transformers.AutoModel.from_pretrained(folder, device_map={"layers": 0, "norm": 1})
