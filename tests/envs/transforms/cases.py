"""An example of each transform on the Ticker environment, for either package."""

import torch


def layer(weight):
    network = torch.nn.Linear(2, 3, bias=False)
    torch.nn.init.constant_(network.weight, weight)
    return network


CASES = {
    "ActionChunkTransform": lambda p: p.ActionChunkTransform(2, action_key="push"),
    "ActionDiscretizer": lambda p: p.ActionDiscretizer(4, "push"),
    "ActionMask": lambda p: p.ActionMask(),
    "BatchSizeTransform": lambda p: p.BatchSizeTransform(reshape_fn=lambda x: x.unsqueeze(-1)),
    "CatFrames": lambda p: p.CatFrames(3, -1, ["observation"]),
    "CatFrames constant": lambda p: p.CatFrames(3, -3, ["image"], ["frames"], "constant", 2),
    "CatTensors": lambda p: p.CatTensors(["wide", "observation"]),
    "CenterCrop": lambda p: p.CenterCrop(3, 2, ["image"]),
    "ClipTransform": lambda p: p.ClipTransform(
        ["wide", "reward"], None, ["push"], low=-0.5, high=0.5
    ),
    "Compose": lambda p: p.Compose(
        p.ToTensorImage(), p.GrayScale(), p.CatFrames(2, -3), p.StepCounter(2)
    ),
    "CountBonus": lambda p: p.CountBonus(warmup=3, n_bits=3),
    "DTypeCastTransform": lambda p: p.DTypeCastTransform(torch.uint8, torch.float32),
    "DeviceCastTransform": lambda p: p.DeviceCastTransform("cpu"),
    "DoubleToFloat": lambda p: p.DoubleToFloat(),
    "ExcludeTransform": lambda p: p.ExcludeTransform("pixels", "wide"),
    "FiniteTensorDictCheck": lambda p: p.FiniteTensorDictCheck(),
    "FlattenObservation": lambda p: p.FlattenObservation(-3, -2),
    "FrameSkipTransform": lambda p: p.FrameSkipTransform(2),
    "GrayScale": lambda p: p.GrayScale(["image"]),
    "Hash": lambda p: p.Hash(["pixels", "wide"], ["digest", "other"], repertoire={}),
    "InitTracker": lambda p: p.InitTracker(),
    "NoopResetEnv": lambda p: p.NoopResetEnv(1, random=False),
    "ObservationNorm": lambda p: p.ObservationNorm(
        torch.tensor([1.0, 2]), torch.tensor([-3.0, 4]), ["observation"], None, ["push"]
    ),
    "PermuteTransform": lambda p: p.PermuteTransform((-1, -3, -2), ["pixels"]),
    "MeanActionSelector": lambda p: p.MeanActionSelector(action_key="push"),
    "RNDTransform": lambda p: p.transforms.RNDTransform(layer(0.3), layer(-0.2)),
    "ReduceTransform": lambda p: p.ReduceTransform(
        ["observation", "wide"], "product", fn=torch.mul
    ),
    "RenameTransform": lambda p: p.RenameTransform(
        ["wide", "reward"], [("a", "b"), "pay"], ["push"], ["u"]
    ),
    "Resize": lambda p: p.Resize(3, 2, "bicubic", ["image"]),
    "RewardClipping": lambda p: p.RewardClipping(1.5, 2.5),
    "RewardNorm": lambda p: p.RewardNorm(0.9),
    "RewardScaling": lambda p: p.RewardScaling(1, 3, standard_normal=True),
    "RewardSum": lambda p: p.RewardSum(),
    "SelectTransform": lambda p: p.SelectTransform("observation"),
    "SignTransform": lambda p: p.SignTransform(["observation", "reward"]),
    "SqueezeTransform": lambda p: p.SqueezeTransform(-1, in_keys=["column"]),
    "Stack": lambda p: p.Compose(
        p.SqueezeTransform(-1, in_keys=["column"]),
        p.ClipTransform(["column"], low=-0.5, high=0.5),
        p.Stack(["observation", "column"], "both"),
    ),
    "StepCounter": lambda p: p.StepCounter(2),
    "TargetReturn": lambda p: p.TargetReturn(10.0),
    "TensorDictPrimer": lambda p: p.TensorDictPrimer(h=p.Unbounded(5), default_value=2.0),
    "ToTensorImage": lambda p: p.ToTensorImage(),
    "TrajCounter": lambda p: p.TrajCounter(),
    "UnaryTransform": lambda p: p.UnaryTransform(
        ["observation"], ["cubed"], fn=lambda x: x[..., :1] ** 3
    ),
    "UnsqueezeTransform": lambda p: p.UnsqueezeTransform(
        -2, in_keys=["observation"], in_keys_inv=["push"]
    ),
    "VecNorm": lambda p: p.VecNorm(decay=0.9),
    "VecNormV2": lambda p: p.VecNormV2(["observation"], decay=1.0),
    "VecNormV2 stateless": lambda p: p.VecNormV2(["observation"], ["z"], stateful=False, decay=0.9),
}
