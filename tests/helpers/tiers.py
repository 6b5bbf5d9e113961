"""Which tests each form of `scripts/test` runs, as patterns on their ids."""

import re


def _any(*patterns):
    return re.compile("|".join(patterns))


# `fast`: these compile nothing but the kernels.
FAST = _any(
    r"^(config|core|arrays)/(?!test_pytensor_ml)(?!.*keras)",
    r"^(test_schedules|test_compat|test_layout|rules/test_trajectories|runs/test_metrics)",
    r"^wrappers/test_(rates|stacks.py::test_each_wrapper)",
    r"^test_contract.py::test_(is_|updates_start|a_call|an_unknown|state_can|.*_is_checked)",
    r"^test_contract.py::test_fused_equals_plain.*float32",
    r"^minimizing/.*(least_squares\[minimize|reason_is_honest)",
)
# Only in `all`: long compilations of code that other cases also run, and long fits.
SLOW = _any(
    r"modes_agree\[(simplex|line_search|natural_gradient|levenberg_marquardt|decorrelate)-FAST_RUN",
    r"matches_the_plain_graph\[(?!adam-).*-bare",
    r"closed_form\[float64-JAX",
    r"nothing_as_large_as_the_table_is_built\[CVM",
    r"six_digits.*(Bennett5|ENSO|MGH17)|large_float32_start\[line_search.*-50\]",
    r"many_group_effects|test_finetune|test_mean_field_says",
    r"test_(a_longer_fit|full_rank_advi_works|a_fit_that_is_too_short|it_warns_where.*slopes)",
)
# The oldest stack has torch, and other versions of PyTensor and PyMC.
OLDEST = _any(
    r"^(test_contract|test_compat|test_migration|released/|minimizing/|variational/)",
    r"torch|PYTORCH|arrays\.md",
    r"^(rules/test_trajectories|rules/test_muon|wrappers/test_low_precision)",
)
SLOW_ON_OLDEST = _any(
    r"modes_agree.*FAST_RUN|lowers_a_loss|can_be_shared|evaluating|zero_grad",
    r"test_optimizer_|stay_close|six_digits|reason_is_honest|right_or_says|a_steep_start",
    r"against_numpy|a_checkpoint_resumes",
    r"^variational/(?!.*(like_that_of_pm_sample|closed_form|kilpisjarvi|test_pymc))",
)


def is_run(test, size, oldest):
    if oldest and not OLDEST.search(test):
        return False
    if size == "all":
        return True
    if SLOW.search(test) or (oldest and SLOW_ON_OLDEST.search(test)):
        return False
    return size == "ci" or bool(FAST.search(test))
