"""The patches of Accelerate, Transformers, Lightning and others.

The libraries keep global state, so each scenario runs in a fork of a process that imported them.
"""

import contextlib
import importlib
import os
import signal
import tempfile
import threading
from pathlib import Path

import torch
from needed import COVERED, without
from support import PRETRAINED, executions, same
from support.ranks import run_ranks
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils.data import DataLoader

import torch_pjrt
from torch_pjrt.patches import guest
from torch_pjrt.patches.registry import PATCHES

SCENARIOS = []


def scenario(name, ranks=1):
    COVERED.add(name)
    return lambda function: SCENARIOS.append((name, function, ranks)) or function


def accelerator(**options):
    return importlib.import_module("accelerate").Accelerator(**options)


@scenario("take_only_the_jobs_meant_for_xla")
def told_to_use_the_cpu():
    assert accelerator(cpu=True).device.type == "cpu"
    assert not torch.xla.is_initialized()


@scenario("take_only_the_jobs_meant_for_xla")
def beside_a_gpu():
    guest._torch_has_an_accelerator = lambda: True
    os.environ.pop("PJRT_DEVICE", None)
    assert accelerator().device.type != "xla"
    os.environ["USE_TORCH_XLA"] = "1"
    assert guest.is_the_default()


def mixed_precision_on(kind):
    import torch_xla.runtime

    torch_xla.runtime.device_type = lambda: kind
    job = accelerator(mixed_precision="bf16")
    with job.autocast():
        assert (
            torch.ones(2, 2, device="xla") @ torch.ones(2, 2, device="xla")
        ).dtype == torch.bfloat16
    assert "XLA_USE_BF16" not in os.environ


@scenario("mix_precision_on_every_plugin")
def mixed_precision_on_cuda():
    mixed_precision_on("CUDA")


@scenario("mix_precision_on_every_plugin")
def mixed_precision_on_a_tpu():
    mixed_precision_on("TPU")


@scenario("mix_precision_in_bfloat16")
def lightning_with_mixed_precision():
    from lightning import Fabric

    fabric, seen = Fabric(accelerator="tpu", devices=1, precision="bf16-mixed"), []
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    fabric.setup(layer)(torch.ones(1, 2, device="xla"))
    assert (seen, layer.weight.dtype) == ([torch.bfloat16], torch.float32)


@scenario("generate_with_a_static_cache")
def generating_on_an_accelerator():
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    torch_pjrt._C.is_cpu = lambda: False
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)).to("xla")
    prompt = torch.ones(1, 2, dtype=torch.long, device="xla")
    made = model.generate(prompt, max_new_tokens=1, return_dict_in_generate=True)
    assert any(isinstance(each, StaticCache) for each in made.values())


@scenario("share_the_state_between_threads")
def state_in_a_helper_thread():
    from accelerate import PartialState

    accelerator()
    seen = []
    thread = threading.Thread(target=lambda: seen.append(dict(PartialState._shared_state)))
    thread.start()
    thread.join()
    assert seen[0]["device"].type == "xla"


@scenario("number_the_ranks_of_a_host")
def lone_process():
    del os.environ["LOCAL_RANK"]
    assert accelerator().is_local_main_process


@scenario("start_from_the_first_ranks_weights", ranks=2)
def ranks_seeded_apart():
    job = accelerator()
    torch.manual_seed(job.process_index)
    weights = job.gather(job.prepare(nn.Linear(1, 1)).weight.detach())
    assert weights[0] == weights[1]


@scenario("gather_without_a_sync", ranks=2)
def gathering_stays_in_the_step():
    job = accelerator()
    gathered = job.gather(torch.ones(1, device="xla") * job.process_index)
    assert (gathered * 2).tolist() == [0, 2]
    assert executions() == 1


@scenario("exchange_objects", ranks=2)
def gathering_objects():
    job = accelerator()
    assert job.gather_for_metrics(["x" * job.process_index]) == ["", "x"]


@scenario("broadcast_tensors_in_place", ranks=2)
def broadcasting_from_the_second_rank():
    from accelerate.utils import broadcast

    x = torch.tensor([accelerator().process_index]).to("xla")
    broadcast({"x": x}, from_process=1)
    assert x.item() == 1


@scenario("keep_a_prepared_loader_a_data_loader")
def prepared_loader():
    loader = accelerator().prepare(DataLoader(range(8), 2))
    assert isinstance(loader, DataLoader)
    assert (len(loader.dataset), [x.is_xla for x in loader]) == (8, [True] * 4)


@scenario("skip_batches_of_any_loader")
def skipping_batches():
    assert len(list(accelerator().skip_first_batches(DataLoader(range(8), 2), 1))) == 3


def trainer(kind=None, **options):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=8, num_attention_heads=2, **sizes)
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 16
    options = {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True} | options
    arguments = transformers.TrainingArguments("output", **options)
    model = transformers.LlamaForCausalLM(config)
    return (kind or transformers.Trainer)(model, arguments, train_dataset=rows)


@scenario("follow_accelerates_choice_of_device")
def trainer_told_to_use_the_cpu():
    trainer(use_cpu=True, save_strategy="steps", save_steps=1).train()
    assert not torch.xla.is_initialized()


@scenario("accept_bfloat16_after_a_job_on_the_cpu")
def bfloat16_after_the_cpu():
    trainer(use_cpu=True)
    assert trainer(bf16=True).args.device.type == "xla"


@scenario("build_masks_without_reading_them")
def forward_pass_with_a_mask():
    tokens = torch.ones(1, 4, dtype=torch.int64).to("xla")
    model = trainer().model.to("xla")
    before = executions()
    model(tokens, attention_mask=tokens)
    assert executions() == before


@scenario("make_the_optimizer_of_a_sharded_model", ranks=2)
def sharded_model():
    assert trainer(fsdp=True, fsdp_config={"xla": True}).train().global_step == 1


@scenario("save_models_as_on_other_devices")
def subclass_that_saves():
    from transformers import Trainer

    class Own(Trainer):
        def _save(self, *_, **__):
            Path("own").touch()

    trainer(Own).save_model()
    assert Path("own").exists()


@scenario("resume_checkpoints_of_other_devices")
def checkpoint_from_the_cpu():
    trainer(use_cpu=True, save_strategy="steps", save_steps=1).train()
    resumed = trainer(max_steps=2)
    assert resumed.train("output/checkpoint-1").global_step == 2
    assert resumed.model.device.type == "xla"


@scenario("run_pretrained_models_without_hub_kernels")
def pretrained_model_changes_mode():
    from transformers import AutoModel

    model = AutoModel.from_pretrained(PRETRAINED, num_hidden_layers=1, device_map="xla")
    assert model.train().eval().device.type == "xla"


@scenario("count_classes_in_linear_memory")
def confusion_matrix():
    from torchmetrics.functional import confusion_matrix

    guesses, labels = torch.randint(300, (2, 512))
    with torch.profiler.profile(profile_memory=True) as profile:
        expected = confusion_matrix(guesses, labels, "multiclass", num_classes=300)
    assert max(event.cpu_memory_usage for event in profile.events()) < 2 * expected.nbytes
    actual = confusion_matrix(guesses.to("xla"), labels.to("xla"), "multiclass", num_classes=300)
    same(actual, expected)


def fabric(**options):
    return importlib.import_module("lightning").Fabric(**options)


@scenario("offer_the_accelerator_on_request")
def lightning_chooses():
    assert fabric().device.type == "cpu"
    assert fabric(accelerator="tpu", devices=1).device.type == "xla"


def launch_fabric(function):
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    return fabric(accelerator="tpu").launch(function)


@scenario("run_in_place_under_torchrun", ranks=2)
def lightning_under_torchrun():
    assert launch_fabric(lambda job: job.global_rank) == int(os.environ["RANK"])


@scenario("broadcast_objects_of_any_size", ranks=2)
def lightning_broadcasts():
    text = "long" * 999
    assert launch_fabric(lambda job: job.broadcast(text if job.is_global_zero else "")) == text


@scenario("convert_to_true_precision")
def lightning_in_bfloat16():
    job = fabric(accelerator="tpu", devices=1, precision="bf16-true")
    assert job.setup(nn.Linear(2, 2)).weight.dtype == torch.bfloat16


def give_up(*_):
    os.killpg(0, signal.SIGKILL)


def run_rank(_rank, function, folder, lifted):
    os.chdir(folder)
    # Without their patch some hang, and Lightning's children would outlive the rank.
    os.setpgid(0, 0)
    signal.signal(signal.SIGALRM, give_up)
    signal.signal(signal.SIGTERM, give_up)
    signal.alarm(15 if lifted else 120)
    with without(lifted) if lifted else contextlib.nullcontext():
        function()


def failure_of(function, ranks, lifted=None):
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch_pjrt.launch(run_rank, (function, folder, lifted), ranks, "fork")
        except (ProcessExitedException, ProcessRaisedException) as error:
            return str(error)
    return None


def run_scenarios():
    from transformers import BertModel, LlamaForCausalLM  # noqa: F401

    for each in PATCHES:
        importlib.import_module(each.target)
    problems = [f"{each.name}: {each.failure}" for each in PATCHES if each.failure]
    for name, function, ranks in SCENARIOS:
        if failure := failure_of(function, ranks):
            problems.append(f"{function.__name__} fails: {failure}")
        elif not failure_of(function, ranks, lifted=name):
            problems.append(f"{function.__name__} passes without {name}")
    assert not problems, "\n".join(problems)


def test_each_patch_works_and_is_needed():
    run_ranks(1, run_scenarios, backend=None)
