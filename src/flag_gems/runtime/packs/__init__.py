"""Op packs: wheels that bring ops, tuning tables and precompiled kernels. See docs/packs.md."""
