from tests.opinfo import Family

_LOSSES = "nll_loss cross_entropy mse_loss smooth_l1_loss binary_cross_entropy"

FAMILY = Family(folders=["loss"], opinfos=[f"nn.functional.{name}" for name in _LOSSES.split()])
