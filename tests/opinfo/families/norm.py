from tests.opinfo import Family

_NORMS = """
native_layer_norm native_batch_norm _native_batch_norm_legit nn.functional.layer_norm
nn.functional.group_norm nn.functional.batch_norm nn.functional.instance_norm nn.functional.rms_norm
"""

FAMILY = Family(folders=["norm"], opinfos=_NORMS.split())
