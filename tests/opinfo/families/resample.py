from tests.opinfo import Family

_RESAMPLERS = "interpolate upsample_nearest upsample_bilinear grid_sample"

FAMILY = Family(
    folders=["image.resample_ops"],
    opinfos=["grid_sampler_2d", *(f"nn.functional.{name}" for name in _RESAMPLERS.split())],
)
