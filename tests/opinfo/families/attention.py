from tests.opinfo import Family

FAMILY = Family(folders=["attention"], opinfos=["nn.functional.scaled_dot_product_attention"])
