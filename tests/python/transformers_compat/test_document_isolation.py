"""NaN in one packed document does not affect the other documents."""

import math

import pytest
import torch

from transformers_compat.model_pairs import make_model_pair

DOCUMENT_LENGTHS = (7, 3, 5)
DOCUMENT_IDS = torch.arange(3).repeat_interleave(torch.tensor(DOCUMENT_LENGTHS))
POSITIONS = torch.cat([torch.arange(length) for length in DOCUMENT_LENGTHS])[None]
OFFSETS = torch.tensor((0, *DOCUMENT_LENGTHS)).cumsum(0).int()
POISONED_TOKEN = 8

PACKINGS = {
    "positions": {},
    "offsets": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
    "boolean_mask": {"attention_mask": (DOCUMENT_IDS[:, None] == DOCUMENT_IDS).tril()[None, None]},
}


def compute_logits_and_gradient(model, embeddings, packing):
    embeddings = embeddings.clone().requires_grad_()
    logits = model(inputs_embeds=embeddings, position_ids=POSITIONS, use_cache=False, **packing).logits
    return logits.detach(), *torch.autograd.grad(logits.square().sum(), embeddings)


@pytest.mark.parametrize(
    "packing", ["positions", "offsets", pytest.param("boolean_mask", marks=pytest.mark.cpu_only)]
)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_nan_stays_in_its_document(name, packing):
    _, model = make_model_pair(name)
    embeddings = torch.randn(1, len(DOCUMENT_IDS), model.config.hidden_size)
    expected = compute_logits_and_gradient(model, embeddings, PACKINGS[packing])
    embeddings[0, POISONED_TOKEN] = math.nan
    actual = compute_logits_and_gradient(model, embeddings, PACKINGS[packing])
    is_clean = DOCUMENT_IDS[POISONED_TOKEN] != DOCUMENT_IDS
    for poisoned, clean in zip(actual, expected, strict=True):
        assert poisoned[0, POISONED_TOKEN].isnan().all()
        torch.testing.assert_close(poisoned[0, is_clean], clean[0, is_clean])
