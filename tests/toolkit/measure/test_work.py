import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.toolkit.measure.work import least_work
from flag_gems.toolkit.measure.workloads import declared_workloads
from flag_gems.toolkit.tune.tasks import plan_of

LOGITS, PARAMETERS = 4096 * 128256 * 2, 243_286_016 * 2


def work_of(op, label):
    (workload,) = (
        x for x in declared_workloads([OPS[op]], [torch.bfloat16], "full") if x.case.label == label
    )
    return least_work(workload, plan_of(workload, named_target("sm_90")))


@pytest.mark.parametrize(
    ("op", "label", "moved"),
    [
        ("add", "dense", 3 * 2**27),
        ("nll_loss_forward", "vocabulary 128256", 4096 * (8 + 2)),
        ("nll_loss_backward", "vocabulary 128256", LOGITS),
        ("cross_entropy_in_place", "vocabulary 128256", 2 * LOGITS),
        ("foreach_mul_", "4 layers", 2 * PARAMETERS),
        ("foreach_zero_", "4 layers", PARAMETERS),
        ("fused_adamw_", "4 layers", 7 * PARAMETERS),
        ("reshape_and_cache", "64 tokens", 4 * 64 * 8 * 128 * 2),
        ("index_select", "embedding", 2 * 16384 * 2048 * 2),
        ("grouped_mm", "mixtral up 32 rows", 4 * 4096 * 14336 * 2),
    ],
)
def test_bytes_are_those_that_must_move(op, label, moved):
    assert work_of(op, label).bytes == pytest.approx(moved, rel=0.01)


def test_scores_between_documents_are_no_work():
    scores = 32 * 8 * (1024 * 1025 // 2)
    assert work_of("programmable_attention", "llama 8 documents").flops == 4 * 128 * scores
    assert work_of("programmable_attention_backward", "llama 8 documents").flops == 10 * 128 * scores


def test_a_matmul_into_fp32_is_held_to_its_operands_ceiling():
    assert work_of("accumulate_product", "vocabulary 128256").dtype == torch.bfloat16
