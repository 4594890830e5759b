"""What every module promises."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.contract.rules import public_subclasses
from tests.modules.cases import arguments, gathered, run, tensors
from tests.parity.packages import OURS

CASES = gathered("CASES")
every_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
EXPORTED = {name: case for name, case in CASES.items() if case.exports}
exported_cases = pytest.mark.parametrize("case", EXPORTED.values(), ids=list(EXPORTED))


def used(case):
    """Returns the module after one call, which gives lazy layers their shapes."""
    module = case.make(OURS)
    run(module, case)
    return module


def floats_to(dtype):
    return lambda x: x.to(dtype) if x.is_floating_point() else x


def test_every_module_has_a_case():
    ours = [c for c in public_subclasses(nn.Module) if ".modules." in c.__module__]
    covered = {name.split()[0] for name in CASES} | set(gathered("ELSEWHERE"))
    assert {cls.__name__ for cls in ours} <= covered


@every_case
def test_copies_act_alike_and_share_nothing(case):
    module = used(case)
    twins = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    expected = run(module, case)
    for parameter in module.parameters():
        parameter.data.zero_()
    for twin in twins:
        assert_close(run(twin, case), expected)


@every_case
def test_a_fresh_module_loads_a_used_ones_state(case):
    module, fresh = used(case), case.make(OURS)
    torch.save(module.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(run(fresh, case), run(module, case))


@every_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtypes(case, dtype):
    out = run(used(case).to(dtype), case, floats_to(dtype))
    for key, x in out.items():
        wanted = torch.promote_types(dtype, torch.float32) if "log_prob" in str(key) else dtype
        assert x.dtype == wanted or not x.is_floating_point()
    assert not any(x.isnan().any() for x in out.values())


@every_case
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_devices(case, device):
    module = used(case)
    expected = {key: (x.shape, x.dtype, device) for key, x in run(module, case).items()}
    out = run(module.to(device), case, lambda x: x.to(device))
    assert {key: (x.shape, x.dtype, x.device.type) for key, x in out.items()} == expected


@pytest.mark.slow
@exported_cases
def test_compiles_whole(case):
    torch.compiler.reset()
    module = used(case).eval()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_close(run(compiled, case), run(module, case))


@pytest.mark.slow
@exported_cases
def test_exports(case):
    module, given = used(case).eval(), arguments(case)
    if isinstance(given[0], torch.Tensor):
        args, kwargs = tuple(given), {}
    else:  # a tensordict module takes its entries as keywords too
        args, kwargs = (), {key: given[0][key] for key in module.in_keys}
    program = torch.export.export(module, args, kwargs).module()
    assert_close(tensors(program(*args, **kwargs)), tensors(module(*args, **kwargs)))
