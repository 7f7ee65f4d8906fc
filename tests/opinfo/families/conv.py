from tests.opinfo import Family

_LAYERS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"

FAMILY = Family(folders=["conv"], opinfos=[f"nn.functional.{name}" for name in _LAYERS.split()])
