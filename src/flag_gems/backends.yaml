# Every backend that flag_gems knows. docs/backends.md describes each key.
format: 1

targets:
  # A guess, not a measurement: the limits of a chip that we have no facts about.
  cautious:
    warp_size: 32
    processors: 16
    shared_memory: 49152
    max_programs: 65535
    max_block: 4096
    dtypes: [bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32]
    dot_precisions: [ieee]
    descriptors: false
    tiles: compact
    math_library: triton.language.extra.libdevice  # Triton maps it to the chip's own

  interpreter:
    extends: cautious
    processors: 4
    shared_memory: 1073741824
    max_programs: 2147483647
    max_block: 262144  # it pays by the program, not by the element
    dtypes: &with_fp8
      [bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64, float8_e4m3fn, float8_e5m2]
    tiles: interpreter
    sizes_tiles_per_call: true

  # On a live device, processors, shared_memory and warp_size are read from the device.
  sm_80:  # A100
    extends: cautious
    matches: sm_80$
    compiler: cuda
    arch: 80
    processors: 108
    shared_memory: 166912
    max_programs: 2147483647
    max_block: 16384
    dtypes: [bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64]
    dot_precisions: [ieee, tf32, tf32x3]
    tiles: ampere
    has_async_copy: true
  sm_75:  # T4, and anything older
    extends: sm_80
    matches: sm_[1-7]\d$
    arch: 75
    processors: 40
    shared_memory: 65536
    dtypes: [bool, uint8, int8, int16, int32, int64, float16, float32, float64]
    dot_precisions: [ieee]
    tiles: compact
  sm_86:  # A10
    extends: sm_80
    matches: sm_8[1-8]$
    arch: 86
    processors: 72
    shared_memory: 101376
    tiles: compact
  sm_89:  # RTX 4090
    extends: sm_86
    matches: sm_89$
    arch: 89
    processors: 128
    dtypes: *with_fp8
  sm_90:  # H100 SXM
    extends: sm_80
    matches: sm_90$
    arch: 90
    processors: 132
    shared_memory: 232448
    dtypes: *with_fp8
    descriptors: true
    tiles: hopper
    has_async_copy: true
    has_warpgroups: true
  sm_100:  # B200
    extends: sm_90
    matches: sm_1[01]\d$
    arch: 100
    processors: 148
    has_tensor_memory: true
  sm_120:  # RTX 5090, and anything newer. It has TMA, but too little shared memory for Hopper's tiles.
    extends: sm_89
    arch: 120
    processors: 170

  gfx942:  # MI300X
    extends: cautious
    matches: gfx942
    compiler: hip
    arch: gfx942
    warp_size: 64
    processors: 304
    shared_memory: 65536
    max_programs: 4194303  # HIP counts threads in 32 bits, and a program may have 1024
    max_block: 16384
    dtypes: [bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64]

  ascend910b:  # warp_size is the cautious default's: the chip has no warps
    extends: cautious
    compiler: npu
    arch: Ascend910B4
    processors: 40  # vector cores; it has half as many cube cores
    shared_memory: 196608  # the unified buffer, which double buffering halves
    max_programs: 65535
    max_block: 4096
    dot_precisions: [ieee, hf32]
    tiles: cube
    has_vector_buffer: true
    broadcasts_addresses: false
    compiles_edge_loops: false
    math_library: triton.language.extra.ascend.libdevice

  br2xx:  # only the math library is known; the rest is the cautious default
    extends: cautious
    math_library: triton.language.extra.supa

backends:
  cpu-interpreter:
    vendor: cpu
    hardware: Any CPU, in Triton's interpreter
    verified: interpreter
    python: ["3.12", "3.11", "3.13"]
    device: cpu
    dispatch_key: CPU
    stock_triton: true
    targets: [interpreter]
    packages:
      torch==2.16.0: pypi
    compilers:
      triton:
        triton==3.9.0: pypi

  nvidia-cuda133:
    vendor: nvidia
    hardware: NVIDIA GPUs, CUDA 13
    verified: compiled
    python: "3.12"
    cmake_backend: CUDA
    device: cuda
    dispatch_key: CUDA
    light_ops: false
    needs_evidence: true
    stock_triton: true
    targets: [sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_120]
    detect:
      command: nvidia-smi
      device_name: NVIDIA|Tesla|Quadro|GeForce
    sdk_version: "CUDA (UMD )?Version *: *(1[3-9]|[2-9]\\d)"
    visible_devices: [CUDA_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-nvidia/simple
    packages:
      torch==2.11.0: pypi
    compilers:
      flagtree:
        flagtree==0.7.0: vendor
      triton:
        triton==3.6.0: pypi
    prepend:
      PATH: [/usr/local/cuda/bin]
      LD_LIBRARY_PATH: [/usr/local/cuda/lib64]

  nvidia-cuda128:
    extends: nvidia-cuda133
    hardware: NVIDIA GPUs, CUDA 12.8
    verified: compiled
    sdk_version: "CUDA (UMD )?Version *: *12"
    packages:
      torch==2.10.0: pypi
    compilers:
      flagtree:
        flagtree==0.6.1: vendor
      triton:
        triton==3.6.0: pypi

  amd-rocm:
    vendor: amd
    hardware: AMD GPUs, ROCm 7.2
    verified: compiled
    python: "3.12"
    device: cuda
    dispatch_key: CUDA
    light_ops: false
    needs_evidence: true
    stock_triton: true
    targets: [gfx942, cautious]
    detect:
      torch_attribute: version.hip
      command: rocm-smi
    visible_devices: [HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES]
    indexes:
      vendor: https://download.pytorch.org/whl/rocm7.2
    packages:
      torch==2.11.0+rocm7.2: vendor
    compilers:
      triton:
        triton-rocm==3.6.0: vendor

  ascend-cann900:
    vendor: ascend
    hardware: Huawei Ascend 910B, CANN 9.0
    python: "3.11"
    cmake_backend: NPU
    device: npu
    dispatch_key: PrivateUse1
    plugin: torch_npu
    targets: [ascend910b]
    detect:
      torch_attribute: npu
      command: npu-smi info
    visible_devices: [ASCEND_RT_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-ascend/simple
    packages:
      torch==2.10.0+cpu: vendor
      torch-npu==2.10.0: vendor
      decorator: pypi
      attrs: pypi
      psutil: pypi
    compilers:
      flagtree:
        flagtree==0.6.1+ascend3.5: vendor
      triton:
        triton==3.5.0: vendor
        triton-ascend==3.2.1: vendor
    source: [/usr/local/Ascend/cann/set_env.sh]

  ascend-cann850:
    extends: ascend-cann900
    hardware: Huawei Ascend 910B, CANN 8.5
    verified: compiled
    packages:
      torch==2.9.0+cpu: vendor
      torch-npu==2.9.0: vendor
      decorator: pypi
      attrs: pypi
      psutil: pypi
    compilers:
      flagtree:
        flagtree==0.6.0+ascend3.2: vendor
      triton:
        triton-ascend==3.2.0: vendor

  hygon-dtk2604:
    vendor: hygon
    hardware: Hygon DCUs, DTK 26.04
    python: "3.10"
    device: cuda
    dispatch_key: CUDA
    detect:
      torch_attribute: __hcu_version__
      torch_version: \+das
      command: hy-smi
    visible_devices: [HIP_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-hygon/simple
    packages:
      torch==2.9.0+das.opt1.dtk2604: vendor
    compilers:
      triton:
        triton==3.5.1+das.opt1.dtk2604.torch290: vendor
    source: [/opt/dtk-26.04/env.sh]
    variables:
      TRITON_HIP_CLANG_PATH: /opt/dtk-26.04/aillvm/bin/clang-18

  metax-maca3810:
    vendor: metax
    hardware: MetaX GPUs, MACA 3.8.1
    python: "3.12"
    device: cuda
    dispatch_key: CUDA
    detect:
      torch_version: \+metax
      command: mx-smi
    visible_devices: [MACA_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-metax/simple
    packages:
      torch==2.10.0+metax3.8.1.0: vendor
      numpy==2.3.5: pypi
    compilers:
      triton:
        triton==3.6.0+metax3.8.1.0: vendor
    variables:
      MACA_PATH: /opt/maca
    prepend:
      PATH: [/opt/maca/bin, /opt/maca/mxgpu_llvm/bin]
      LD_LIBRARY_PATH: [/opt/maca/lib, /opt/maca/mxgpu_llvm/lib]

  metax-maca3720:
    extends: metax-maca3810
    hardware: MetaX GPUs, MACA 3.7.2
    packages:
      torch==2.8.0+metax3.7.2.0: vendor
      numpy==2.3.5: pypi
    compilers:
      triton:
        triton==3.0.0+metax3.7.2.0: vendor

  mthreads-musa520:
    vendor: mthreads
    hardware: Moore Threads GPUs, MUSA 5.2.0
    python: "3.10"
    cmake_backend: MUSA
    device: musa
    dispatch_key: PrivateUse1  # the vendor also calls it MUSA, a name that stock torch does not know
    plugin: torch_musa
    detect:
      torch_attribute: musa
      command: mthreads-gmi
    visible_devices: [MUSA_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-mthreads/simple
    packages:
      torch==2.9.1+musa5.2.0: vendor
      torch-musa==2.9.1: vendor
      mkl==2024.0.0: pypi
    compilers:
      flagtree:
        flagtree==0.7.0+mthreads3.6: vendor
      triton:
        # Not PyPI's package of the same name and version. `==` would also match MUSA 4.3.6's build.
        triton===3.6.0: vendor
    variables:
      MUSA_HOME: /usr/local/musa
    prepend:
      PATH: [/usr/local/musa/bin]
      LD_LIBRARY_PATH: [/usr/local/musa/lib, "{venv}/lib"]

  mthreads-musa436:
    extends: mthreads-musa520
    hardware: Moore Threads GPUs, MUSA 4.3.6
    packages:
      torch==2.9.0+musa.4.3.6: vendor
      torch-musa==2.9.0: vendor
      mkl==2024.0.0: pypi
    compilers:
      flagtree:
        flagtree==0.6.0+mthreads3.6: vendor
      triton:
        triton==3.6.0+git89458660: vendor

  enflame-tops1910:
    vendor: enflame
    hardware: Enflame GCUs, TopsRider 1.9.10
    python: "3.12"
    cmake_backend: GCU
    device: gcu
    dispatch_key: PrivateUse1
    plugin: torch_gcu
    detect:
      torch_attribute: gcu
    visible_devices: [TOPS_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-enflame/simple
    packages:
      torch==2.10.0+cpu: vendor
      torch-gcu==2.10.0+3.7.20260408: vendor
      pyefml==1.9.10: vendor
    compilers:
      triton:
        triton==3.6.0: vendor
        triton-gcu==3.6.0+1.0.20260521.cc.1.9.10: vendor
    variables:
      TORCH_GCU_ENABLE_INT64_AND_UINT64: "1"
      ENABLE_I64_CHECK: "0"
    prepend:
      LD_LIBRARY_PATH: [/opt/OpenCloudOS/gcc-toolset-14/root/usr/lib64]

  cambricon-neuware472:
    vendor: cambricon
    hardware: Cambricon MLUs, Neuware 4.7.2
    python: "3.12"
    cmake_backend: MLU
    device: mlu
    dispatch_key: PrivateUse1
    plugin: torch_mlu
    detect:
      torch_attribute: mlu
      command: cnmon
    visible_devices: [MLU_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-cambricon/simple
    packages:
      torch==2.11.0+cpu: vendor
      torch-mlu==1.33.1+torch2.11.0: vendor
      torch-mlu-ops==1.12.1+torch2.11.0: vendor
      numpy==2.2.6: pypi
      pandas: pypi
    compilers:
      triton:
        triton==3.4.0+mlu2.1.1: vendor
    variables:
      NEUWARE_HOME: /usr/local/neuware
    prepend:
      PATH: [/usr/local/neuware/bin]
      LD_LIBRARY_PATH: [/usr/local/neuware/lib64]

  cambricon-neuware443:
    extends: cambricon-neuware472
    hardware: Cambricon MLUs, Neuware 4.4.3
    python: "3.10"
    packages:
      torch==2.7.1+cpu: vendor
      torch-mlu==1.29.2+torch2.7.1: vendor
      torch-mlu-ops==1.8.0+torch2.7.1: vendor
      numpy==2.2.6: pypi
    compilers:
      triton:
        triton==3.2.0+mlu1.7.2: vendor

  iluvatar-corex450:
    vendor: iluvatar
    hardware: Iluvatar GPUs, CoreX 4.5.0
    python: "3.12"
    cmake_backend: IX
    device: cuda
    dispatch_key: CUDA
    detect:
      torch_attribute: corex
      torch_version: \+corex
      command: ixsmi
    visible_devices: [ILUVATAR_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-iluvatar/simple
    packages:
      torch==2.10.0+corex.4.5.0.20260804: vendor
      numpy<2: pypi
    compilers:
      triton:
        triton==3.2.0+corex.4.5.0.20260804: vendor
    variables:
      COREX_ROOT: /usr/local/corex
    prepend:
      PATH: [/usr/local/corex/bin]
      LD_LIBRARY_PATH: [/usr/local/corex/lib]
      CPATH: [/usr/local/cuda-10.2/include]

  kunlunxin-xre5371:
    vendor: kunlunxin
    hardware: Kunlunxin XPUs, XRE 5.37.1
    python: "3.10"
    device: cuda
    dispatch_key: CUDA
    detect:
      distribution: xmlir  # its torch looks like stock CUDA torch
      command: xpu-smi
    visible_devices: [CUDA_VISIBLE_DEVICES]
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-kunlunxin/simple
    packages:
      torch==2.9.0+cu129: vendor
      xmlir==1.0.0.1: vendor
      torch-plugin==0.1.0: vendor
      torch-xray==2.0.4: vendor
      hydrax==0.1.0: vendor
      hyperparameter==0.5.6: vendor
    compilers:
      triton:
        triton==3.6.0+gitcd2d6c1b: vendor
    variables:
      XPU_EVENT_KL3_ENABLE: "1"
    prepend:
      PATH: [/usr/local/xpu/bin]
      LD_LIBRARY_PATH: [/usr/local/xpu/lib, /usr/local/xcudart/lib]

  biren-br2xx:
    vendor: biren
    hardware: Biren BR2xx GPUs
    python: "3.10"
    device: cuda  # torch_supa redirects it
    dispatch_key: PrivateUse1
    plugin: torch_supa
    targets: [br2xx]
    detect:
      command: brsmi
    indexes:
      vendor: https://resource.flagos.net/repository/flagos-pypi-biren/simple
    packages:
      torch==2.12.0+cpu: vendor
      torch-supa==1.0.0.21200+br2xx: vendor
    compilers:
      triton:
        triton==3.4.0+br2xx: vendor
    source: [/usr/local/birensupa/all/latest/scripts/brsw_set_env.sh]
