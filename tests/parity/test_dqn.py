import pytest
import torch

from tests.parity.packages import BOTH, OURS, THEIRS, TOLERANCE
from tests.steps import assert_same, end_at_padding, random_steps


def twins(encoding, estimator="TD0", **options):
    """Builds the loss from each package, and loads TorchRL's state dict into ours."""

    def build(package):
        spec = package.Categorical(4) if encoding == "categorical" else package.OneHot(4)
        loss = package.DQNLoss(
            package.QValueActor(package.MLP(3, 4, depth=2), spec=spec), **options
        )
        loss.make_value_estimator(package.ValueEstimators[estimator], gamma=0.9)
        return loss

    ours, theirs = map(build, BOTH)
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("encoding", ["categorical", "one_hot"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"double_dqn": True},
        {"delay_value": False},
        {"loss_function": "l1", "reduction": "sum"},
        {"loss_function": "smooth_l1", "reduction": "none"},
        {"use_prioritized_weights": False},
        {"estimator": "TD1"},
        {"estimator": "TDLambda", "double_dqn": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "extra", [None, "priority_weight", ("collector", "mask"), "steps_to_next_obs"]
)
def test_values_priorities_and_gradients(encoding, options, extra):
    data = random_steps(4, 6, encoding=encoding)
    if extra:
        counts = torch.randint(1, 4, (4, 6))
        data[extra] = {"priority_weight": counts / 3, "steps_to_next_obs": counts}.get(
            extra, counts > 1
        )
    if extra == ("collector", "mask"):
        end_at_padding(data)

    def run(loss):
        steps = data.clone()
        out = loss(steps)
        out["loss"].sum().backward()
        gradients = {key: p.grad for key, p in loss.value_network_params.flatten_keys().items()}
        return out.update({"td_error": steps["td_error"], "gradients": gradients})

    assert_same(*map(run, twins(encoding, **options)), **TOLERANCE)


@pytest.mark.parametrize(
    ("updater", "options"),
    [("SoftUpdate", {"tau": 0.1}), ("HardUpdate", {"value_network_update_interval": 3})],
)
def test_training_runs_stay_together(updater, options):
    batches = [random_steps(16) for _ in range(8)]

    def train(package, loss):
        optimizer, update = (
            torch.optim.SGD(loss.parameters(), 0.05),
            getattr(package, updater)(loss, **options),
        )
        update.init_()
        for batch in batches:
            loss(batch.clone())["loss"].backward()
            optimizer.step(), optimizer.zero_grad(), update.step()
        return dict(loss.target_value_network_params.flatten_keys().items()), update.state_dict()

    torch.testing.assert_close(*map(train, BOTH, twins("categorical")), **TOLERANCE)


def test_ensemble_of_an_own_loss_loads():
    def build(package):
        class Own(package.LossModule):
            def __init__(self):
                super().__init__()
                critic = package.ValueOperator(package.MLP(3, 1, depth=1))
                self.convert_to_functional(
                    critic, "critic", expand_dim=3, create_target_params=True
                )

        return Own()

    ours, theirs = build(OURS), build(THEIRS)
    ours.load_state_dict(theirs.state_dict())
    for i in range(3):
        assert_same(ours.critic_params[i], theirs.critic_params[i])
        assert_same(ours.target_critic_params[i], theirs.target_critic_params[i])
