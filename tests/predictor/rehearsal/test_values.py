import pytest

pytestmark = pytest.mark.cuda_build


def guesses(result):
    return [note for note in result.notes if "never computed" in note]


def test_integers_are_what_the_cpu_computes(project):
    assert guesses(project.rehearse("python against_the_cpu.py")) == []


def test_a_branch_on_made_up_values_is_named_but_logging_and_checks_for_nan_are_not(project):
    result = project.rehearse_script("""
        import torch
        scores = torch.nn.Linear(512, 8).cuda()(torch.randn(4096, 512).cuda())
        print(scores.mean().item())
        assert not scores.isnan().any() and scores.sum().isfinite()
        if scores.max() > 100:
            pass
        counts = scores.softmax(1).topk(2).indices.flatten().bincount().tolist()
        assert len(counts) == 8 and sum(counts) == 8192 and min(counts) > 900, counts
    """)

    (note,) = guesses(result)
    assert "at train.py:5, train.py:7." in note


def test_what_a_triton_kernel_should_have_counted_is_not_taken_for_real(project):
    result = project.rehearse_script("""
        import torch, triton, triton.language as tl
        @triton.jit
        def count(total):
            tl.atomic_add(total, 1)
        total = torch.zeros(1, dtype=torch.int32, device="cuda")
        count[(9,)](total)
        torch.empty(int(total), device="cuda")
    """)

    assert "train.py:7" in guesses(result)[0]
