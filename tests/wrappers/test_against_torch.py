"""`swa` and `cautious`, against loops that are written in torch."""

import pytest
from harness import Run, assert_close
from trajectories import GRADIENTS, START, final

from optrules import accumulate, adam, averaged, cautious, swa

pytestmark = pytest.mark.needs_torch
torch = pytest.importorskip("torch")


def torch_steps(gradients):
    """The model, and its parameters before the step, after each step of Adam."""
    model = torch.nn.ParameterList([torch.tensor(x) for x in START])
    optimizer = torch.optim.Adam(model.parameters())
    for grads in gradients:
        before = [p.detach().clone() for p in model]
        for p, g in zip(model, grads, strict=True):
            p.grad = torch.tensor(g)
        optimizer.step()
        yield model, before


def values(model):
    return [p.detach().numpy() for p in model.parameters()]


def test_swa_is_torchs_averaged_model():
    run, mean = Run(swa(adam, start=7, every=4), *START), None
    for t, (model, _) in enumerate(torch_steps(GRADIENTS), 1):
        run.step(*GRADIENTS[t - 1])
        if t > 7 and (t - 7) % 4 == 0:
            mean = mean or torch.optim.swa_utils.AveragedModel(model)
            mean.update_parameters(model)
        with averaged(run.updates):
            assert_close(run.values, values(mean or model), 1e-9)


@pytest.mark.parametrize("every", [1, 3])
def test_cautious_masks_torchs_adam_by_the_mean_gradient(every):
    batches = [GRADIENTS[i : i + every] for i in range(0, len(GRADIENTS), every)]
    means = [[sum(x) / every for x in zip(*batch, strict=True)] for batch in batches]
    for model, before in torch_steps(means):
        for p, old in zip(model, before, strict=True):
            mask = ((p.data - old) * p.grad < 0).double()
            p.data = old + (p.data - old) * mask / mask.mean().clamp(min=1e-3)
    assert_close(final(cautious(accumulate(adam, every))), values(model))
