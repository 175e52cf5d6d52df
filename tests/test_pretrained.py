"""Pretrained models from Hugging Face, unchanged, against the CPU."""

import copy

import pytest
import torch
from support import compilations, fallbacks, same, settle

from torch_pjrt import settings

if not settings.flag("TORCH_PJRT_TEST_FULL", default=False):
    pytest.skip("it downloads 1.4 GB, so only `make test-full` runs it", allow_module_level=True)

import transformers

pytestmark = pytest.mark.timeout(900)


def text(*extra):
    tokens = torch.randint(1000, 5000, (2, 12))
    mask = torch.ones_like(tokens)
    mask[1, 9:] = 0
    return {"input_ids": tokens, "attention_mask": mask} | dict.fromkeys(extra, tokens)


def images():
    return {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([3, 500])}


def speech():
    return {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(5000, (1, 8))}


MODELS = {
    "distilbert/distilgpt2": ("CausalLM", lambda: text("labels")),
    "google-t5/t5-small": ("Seq2SeqLM", lambda: text("labels")),
    "distilbert/distilbert-base-uncased": ("MaskedLM", lambda: text("labels")),
    "microsoft/resnet-50": ("ImageClassification", images),
    "google/vit-base-patch16-224": ("ImageClassification", images),
    "openai/whisper-tiny": ("SpeechSeq2Seq", speech),
}


def load(name):
    model = getattr(transformers, f"AutoModelFor{MODELS[name][0]}").from_pretrained(name).eval()
    return model, copy.deepcopy(model).to("xla")


def relative_error(actual, expected):
    return ((actual.cpu() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(name):
    inputs, outcomes = MODELS[name][1](), []
    for model in load(name):
        output = model(**{key: value.to(model.device) for key, value in inputs.items()})
        output.loss.backward()
        gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        outcomes.append((output.logits.detach(), torch.cat(gradients)))
    errors = [relative_error(*pair) for pair in zip(*reversed(outcomes), strict=True)]
    print(name, errors)
    assert errors[0] < 1e-4
    assert errors[1] < 1e-3
    assert fallbacks() == []


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_greedy_text(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The house is", return_tensors="pt")
    expected, actual = (
        model.generate(**prompt.to(model.device), max_new_tokens=5, do_sample=False)
        for model in load(name)
    )
    same(actual, expected)
    assert fallbacks() == []


def test_generation_with_a_static_cache_stops_compiling():
    name, counts = "distilbert/distilgpt2", []
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The house is", return_tensors="pt")
    on_cpu, model = load(name)
    options = {"max_new_tokens": 24, "do_sample": False, "cache_implementation": "static"}
    expected = on_cpu.generate(**prompt, **options)

    def count(_tokens, scores):
        counts.append(compilations())
        return scores

    settle()
    same(model.generate(**prompt.to("xla"), **options, logits_processor=[count]), expected)
    print(counts)
    assert counts[-1] == counts[8]
