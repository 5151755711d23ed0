"""Each script's size is known by arithmetic, or in relation to another's."""

import os

import pytest

from cumulus.units import MIB

pytestmark = pytest.mark.cuda_build

MLP_BYTES = 4 * 8 * 2049 * 2048
LLAMA_BYTES = 4 * (2 * 4096 * 512 + 4 * (4 * 512 * 512 + 3 * 512 * 1024 + 2 * 512) + 512)
# Two of cuBLAS's, and the batch.
WORKSPACES = 24 * MIB


def assert_trains_with_adam(result, weight_bytes, *, rel=0.01):
    assert (result.method, result.is_complete) == ("rehearsal", True)
    assert result.steps >= 4
    assert result.breakdown["optimizer state"] == pytest.approx(2 * weight_bytes, rel=rel)
    assert result.allocated_bytes <= result.reserved_bytes < result.device_bytes < result.required_bytes
    assert sum(result.breakdown.values()) == result.device_bytes


def assert_holds_copies(result, weight_bytes, copies):
    assert_trains_with_adam(result, weight_bytes)
    assert copies * weight_bytes <= result.allocated_bytes <= copies * weight_bytes + WORKSPACES


def has_note(result, words):
    return any(words in note for note in result.notes)


@pytest.mark.parametrize("gpu", ["T4", "H100"])
def test_a_loop_with_a_grad_scaler_steps(project, gpu):
    result = project.rehearse("python plain_loop.py scaler", gpu=gpu)

    assert_trains_with_adam(result, MLP_BYTES)
    assert result.allocated_bytes == pytest.approx(5 * MLP_BYTES, abs=70 * MIB)
    assert result.peak_phase == "optimizer"
    assert not has_note(result, "never computed")


def test_expandable_segments_leave_only_a_few_pages_unused(project):
    growing = "import torch\nfor size in range(1, 9):\n    torch.empty(size * 100 * 2**20, dtype=torch.int8, device=0)"

    result = project.rehearse_script(growing, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    usual = project.rehearse_script(growing)

    assert result.allocated_bytes == usual.allocated_bytes == 800 * MIB
    assert result.reserved_bytes <= 840 * MIB
    assert usual.reserved_bytes == 3600 * MIB


@pytest.mark.parametrize("backend", ["ddp", "gloo"])
def test_ddp_under_torchrun_adds_its_buckets(project, backend):
    result = project.rehearse(f"torchrun --nproc-per-node 4 plain_loop.py {backend}")

    assert_holds_copies(result, MLP_BYTES, 6)
    assert result.breakdown["CUDA context"] == 1000 * MIB


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_fsdp_holds_one_ranks_share(project, kind):
    result = project.rehearse(f"torchrun --standalone --nproc-per-node 8 plain_loop.py {kind}")

    assert_trains_with_adam(result, MLP_BYTES / 8)
    assert 4 * MLP_BYTES / 8 < result.allocated_bytes < 2 * MLP_BYTES


@pytest.mark.parametrize(
    ("strategy", "share"), [("ddp", 1), ("ddp_spawn", 1), ("fsdp", 1 / 2), ("cumulus", 1), ("cumulus_sharded", 1 / 2)]
)
def test_lightning_launches_its_own_ranks(project, home, strategy, share):
    ours = {"PYTHONPATH": os.environ["PYTHONPATH"]} if "cumulus" in strategy else {}

    result = project.rehearse(f"python lightning_fit.py {strategy}", ours, gpu_count=2)

    assert_trains_with_adam(result, share * MLP_BYTES)
    assert result.breakdown["gradients"] >= share * MLP_BYTES
    assert not (project.folder / "lightning_logs").exists()
    assert [path.name for path in home.root.iterdir()] == ["cache"]


def test_fabric_in_half_precision(project):
    assert_holds_copies(project.rehearse("python fabric_loop.py", gpu_count=2), MLP_BYTES / 2, 6)


def test_the_trainer_under_accelerates_fsdp(project):
    launch = "accelerate launch --num_processes 4 --use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP"

    result = project.rehearse(f"{launch} hf_trainer.py full --output_dir out", gpu_count=4)

    assert_trains_with_adam(result, LLAMA_BYTES / 4, rel=0.02)


def test_the_trainer_with_accumulation_saving_and_evaluation_further_on(project):
    flags = "--output_dir out --gradient_accumulation_steps 2 --save_steps 1 --dataloader_num_workers 2"

    result = project.rehearse(f"python hf_trainer.py full {flags}")

    assert_trains_with_adam(result, LLAMA_BYTES)
    assert has_note(result, "validation and saving, was not reached")
    assert not (project.folder / "out").exists()
    user = result.lines[0]
    assert user.code.endswith(".train()")
    assert any("/transformers/" in line.file for line in user.inside)


def test_qlora_holds_four_bit_weights_and_pages_its_optimizer(project):
    result = project.rehearse("python hf_trainer.py qlora --output_dir out --optim paged_adamw_32bit")

    embeddings = 4 * 2 * 4096 * 512
    assert result.steps == 4
    assert embeddings + (LLAMA_BYTES - embeddings) / 8 < result.breakdown["weights"] < 0.6 * LLAMA_BYTES


def test_a_mixture_of_experts_trains_every_expert_and_says_that_its_routing_is_made_up(project):
    result = project.rehearse("python hf_trainer.py experts --output_dir out")

    more_experts = 4 * 4 * (7 * 3 * 512 * 1024 + 8 * 512)
    assert_trains_with_adam(result, LLAMA_BYTES + more_experts)
    assert has_note(result, "never computed, at transformers/")


def test_trl_fine_tunes_on_batches_of_varying_length(project):
    result = project.rehearse("python trl_trainer.py sft")

    assert_trains_with_adam(result, LLAMA_BYTES)
    assert result.steps > 20
    assert has_note(result, "batches vary")


def test_trl_holds_a_reference_model_for_dpo(project):
    result = project.rehearse("python trl_trainer.py dpo")

    assert_trains_with_adam(result, LLAMA_BYTES)
    assert result.breakdown["weights"] == pytest.approx(2 * LLAMA_BYTES, abs=WORKSPACES)


def test_ligers_kernels_leave_out_the_logits(project):
    flags = "--output_dir out --per_device_train_batch_size 32 --gradient_checkpointing --bf16"

    stock, fused = (
        project.rehearse(f"python hf_trainer.py full {flags} --use_liger_kernel {x}") for x in (False, True)
    )

    assert stock.allocated_bytes - fused.allocated_bytes > 4 * 32 * 256 * 4096


def test_a_diffusers_loop_under_accelerate(project):
    result = project.rehearse("accelerate launch --num_processes 2 --multi_gpu diffusion_loop.py", gpu_count=2)

    assert result.steps >= 4
    assert "unet(" in result.lines[0].code
    assert result.breakdown["activations"] > result.breakdown["weights"]
    assert has_note(result, "cuDNN's workspaces")


def test_a_compiled_model_is_really_compiled(project):
    eager, fused, graphed = (
        project.rehearse(f"python compiled.py {m}") for m in ("eager", "default", "reduce-overhead")
    )

    hidden = 4 * 16384 * 1024
    assert eager.allocated_bytes > 9 * hidden
    assert 2 * hidden < fused.allocated_bytes < 4 * hidden
    assert 2 * hidden < graphed.allocated_bytes < 6 * hidden


def test_generation_runs_to_its_end_with_its_cache(project):
    result = project.rehearse("python generation.py")

    cache = 2 * 2 * 4 * 16 * 500 * 512
    assert (result.steps, result.was_stopped, result.peak_phase) == (0, False, "forward")
    assert result.allocated_bytes > LLAMA_BYTES / 2 + cache


def test_a_recurrent_and_a_convolutional_network_run_and_name_what_cudnn_hides(project):
    result = project.rehearse_script("""
        import torch, torchvision
        torch.backends.cudnn.benchmark = True
        eyes, memory = torchvision.models.resnet18().cuda(), torch.nn.LSTM(1000, 64, 2, dropout=0.1).cuda()
        optimizer = torch.optim.Adam([*eyes.parameters(), *memory.parameters()], fused=True)
        while True:
            memory(eyes(torch.zeros(8, 3, 64, 64).cuda()))[0].sum().backward()
            optimizer.step()
    """)

    # A block may be up to 1 MiB larger than its tensor, and these tensors are small.
    assert_trains_with_adam(result, 4 * (11_689_512 + 4 * 64 * (1000 + 3 * 64 + 4)), rel=0.05)
    assert has_note(result, "Recurrent layers")
