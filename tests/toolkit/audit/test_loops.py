from flag_gems.toolkit.audit import amd, nvidia
from flag_gems.toolkit.audit.machine_code import hot_instructions


def named(opcode):
    return lambda instruction: instruction.opcode == opcode


def hot(*lines):
    text = "\n".join(line if line.endswith(":") else f"    /*0010*/  {line} ;" for line in lines)
    found = hot_instructions(list(nvidia.parse(text)), named("HGMMA"), named("LDG"))
    return [instruction.opcode for instruction in found if "BRA" not in instruction.opcode]


def test_code_around_a_loop_is_not_hot():
    assert hot("STL", ".L_0:", "HGMMA", "@P0 BRA `(.L_0)", "LDL", "EXIT") == ["HGMMA"]


def test_a_loop_that_only_repeats_the_main_loop_is_not_hot():
    listing = (".L_0:", "LDL", ".L_1:", "HGMMA", "@P0 BRA `(.L_1)", "STL", "@P1 BRA `(.L_0)", "EXIT")
    assert hot(*listing) == ["HGMMA"]


def test_an_outer_loop_with_matmuls_of_its_own_is_hot_too():
    listing = (".L_0:", "LDL", ".L_1:", "LDG", "@P0 BRA `(.L_1)", "HGMMA", "@P1 BRA `(.L_0)", "STL", "EXIT")
    assert hot(*listing) == ["LDL", "LDG", "HGMMA"]


def test_a_wait_placed_after_the_exit_does_not_hide_its_loop():
    loop = (".L_0:", "LDL", "@!P0 BRA `(.L_2)", ".L_1:", "HGMMA", "@P1 BRA `(.L_0)", "STL", "EXIT")
    assert hot(*loop, ".L_2:", "SYNCS", "@!P0 BRA `(.L_2)", "BRA `(.L_1)") == ["LDL", "HGMMA"]


def test_an_epilogue_that_most_steps_skip_is_not_hot():
    assert hot(".L_0:", "HGMMA", "BRA.U UP0, `(.L_1)", "LDL", ".L_1:", "@P1 BRA `(.L_0)", "EXIT") == ["HGMMA"]


def test_a_loop_is_found_behind_one_that_is_left_by_a_call():
    first = (".L_0:", "LDG", "@P0 CALL.REL.NOINC `(.L_1)", "BRA `(.L_0)", ".L_1:", "STL")
    found = hot(*first, ".L_2:", "LDL", "HGMMA", "@P0 BRA `(.L_2)", "EXIT")
    assert found == ["LDG", "CALL.REL.NOINC", "LDL", "HGMMA"]


def test_nothing_is_excused_if_a_matmul_seems_out_of_reach():
    assert "STL" in hot("STL", ".L_0:", "LDG", "@P0 BRA `(.L_0)", "EXIT", "HGMMA")


def test_all_of_a_kernel_with_no_loop_is_hot():
    assert hot("STL", "HGMMA", "EXIT", ".L_0:", "BRA `(.L_0)") == ["STL", "HGMMA", "EXIT"]


def test_a_far_branch_closes_a_loop_on_amd():
    text = (
        "\tscratch_store_dword off, v0, off\n.LBB0_1:\n\tv_mfma_f32 a0, v0, v1\n\ts_cbranch_scc0 .LBB0_2\n"
        "\ts_add_u32 s0, s0, (.LBB0_1-.Lpost_getpc0)&4294967295\n\ts_setpc_b64 s[0:1]\n.LBB0_2:\n\ts_endpgm\n"
    )
    found = hot_instructions(list(amd.parse(text)), named("v_mfma_f32"), named("flat_load"))
    assert [instruction.opcode for instruction in found] == ["v_mfma_f32", "s_cbranch_scc0", "s_add_u32"]
