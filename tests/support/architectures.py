"""Well-known architectures from `transformers`, built tiny from their configs, and three training steps for each."""

import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
import transformers

import monarch_hpc as monarch

# Most configs take these names, or map them to their own.
WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**WIDTHS, **TOKENS}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
ROUTED = {**GROUPED, "num_experts_per_tok": 2, "output_router_logits": True}
T5 = {**TOKENS, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
BART = {**TOKENS, "d_model": 16, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
PATCHES = {**WIDTHS, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}

# By family, each model's class and its config. The first of a family is the one that every test run trains.
FAMILIES = {
    "decoders": {
        "LlamaForCausalLM": GROUPED,
        "GPT2LMHeadModel": TEXT,
        "MistralForCausalLM": {**GROUPED, "sliding_window": 4},
        "Qwen2ForCausalLM": GROUPED,
        "Qwen3ForCausalLM": GROUPED,
        "Gemma2ForCausalLM": {**GROUPED, "sliding_window": 4},
        "Phi3ForCausalLM": TEXT,
        "GPTNeoXForCausalLM": {**TEXT, "hidden_size": 32},
        "OPTForCausalLM": {**TEXT, "ffn_dim": 32, "word_embed_proj_dim": 16},
        "BloomForCausalLM": TEXT,
        "FalconForCausalLM": TEXT,
        "MambaForCausalLM": {**TEXT, "state_size": 4},
    },
    "encoders": {
        "BertForMaskedLM": TEXT,
        "RobertaForMaskedLM": TEXT,
        "DistilBertForMaskedLM": {**TEXT, "hidden_dim": 32},
        "AlbertForMaskedLM": {**TEXT, "embedding_size": 8},
        "ElectraForMaskedLM": {**TEXT, "embedding_size": 8},
        "DebertaV2ForMaskedLM": {**TEXT, "relative_attention": True, "position_buckets": 4, "pos_att_type": "p2c|c2p"},
        "ModernBertForMaskedLM": {**TEXT, "cls_token_id": 1, "sep_token_id": 2, "local_attention": 4},
        "LongformerForMaskedLM": {**TEXT, "attention_window": 4},
    },
    "encoder-decoders": {
        "T5ForConditionalGeneration": T5,
        "MT5ForConditionalGeneration": T5,
        "BartForConditionalGeneration": BART,
        "MBartForConditionalGeneration": BART,
        "MarianMTModel": BART,
        "PegasusForConditionalGeneration": BART,
        "WhisperForConditionalGeneration": {**BART, "num_mel_bins": 8, "max_source_positions": 8},
    },
    "vision": {
        "ResNetForImageClassification": {**STAGES, "embedding_size": 8},
        "ViTForImageClassification": PATCHES,
        "SwinForImageClassification": {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2},
        "ConvNextForImageClassification": {**STAGES, "num_stages": 2},
        "Dinov2ForImageClassification": PATCHES,
        "BeitForImageClassification": {**PATCHES, "use_relative_position_bias": True},
        "MobileNetV2ForImageClassification": {"image_size": 32, "depth_multiplier": 0.1},
    },
    "mixtures of experts": {
        "MixtralForCausalLM": {**ROUTED, "num_local_experts": 4, "router_jitter_noise": 0.1},
        "Qwen2MoeForCausalLM": {**ROUTED, "num_experts": 4, "moe_intermediate_size": 16}
        | {"shared_expert_intermediate_size": 16},
        "Qwen3MoeForCausalLM": {**ROUTED, "num_experts": 4, "moe_intermediate_size": 16},
        "OlmoeForCausalLM": {**ROUTED, "num_experts": 4},
        "DeepseekV3ForCausalLM": {**TEXT, **LATENT, "num_key_value_heads": 4, "moe_intermediate_size": 16}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
        "GptOssForCausalLM": {**ROUTED, "num_local_experts": 4, "sliding_window": 4},
        "SwitchTransformersForConditionalGeneration": {**T5, "num_decoder_layers": 2, "num_experts": 4}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    },
}
CONFIGS = {name: config for family in FAMILIES.values() for name, config in family.items()}


def batch_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}
    mask = (torch.arange(8) < torch.tensor([[8], [5]])).long()
    tokens = torch.randint(3, 50, (2, 8)) * mask
    labels = tokens.masked_fill(mask == 0, -100)
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(2, 8, 16), "labels": labels}
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def train(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    config = kind.config_class(**CONFIGS[name])
    for key, value in config.to_dict().items():
        if isinstance(value, float) and any(word in key for word in ("dropout", "pdrop", "drop_path", "layerdrop")):
            setattr(config, key, 0.1)
    model = kind(config).train()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(**batch_for(model)).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return {"losses": losses, **model.state_dict(), **dict(model.named_buffers())}


@pytest.fixture(scope="module")
def sides():
    """A mesh, and a process with plain torch. Some models cache tensors in globals, so the two must not share one."""
    with ProcessPoolExecutor(1, get_context("spawn")) as plain, monarch.local_mesh(gpus_per_host=2) as mesh:
        with mesh.activate():  # Sums depend on the number of threads.
            monarch.remote("torch.set_num_threads").call(torch.get_num_threads()).get(120)
        yield mesh, plain


def train_and_pickle(name):
    return pickle.dumps(train(name))  # Or each tensor would travel as a file descriptor.


def assert_trains_as_local_torch(mesh, plain, name):
    reference = plain.submit(train_and_pickle, name)
    with mesh.activate():
        trained = train(name)
    expected = pickle.loads(reference.result())
    assert all(loss.isfinite() for loss in expected["losses"])
    for rank in range(2):
        torch.testing.assert_close(monarch.inspect(trained, host=0, gpu=rank), expected, rtol=0, atol=0)
