from tests.opinfo import Family

FAMILY = Family(
    folders=["softmaxes"],
    opinfos=[
        "softmax",
        "log_softmax",
        "_softmax_backward_data",
        "nn.functional.softmin",
        "torch.ops.aten._safe_softmax.default",
    ],
)
