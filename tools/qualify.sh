#!/usr/bin/env bash
# Everything that needs a device, from a plain checkout, with the Python that is there and no network.
# shellcheck disable=SC2329  # Stages are called by name.
set -uo pipefail

FIRST=(scenarios training) SECOND=(compile headline repeats kernels tune)
THIRD=(cpp benchmark tests sanitizer rivals)
STAGES=("${FIRST[@]}" "${SECOND[@]}" "${THIRD[@]}")
# Seconds. They add up to 500 for each of the three commands. What a stage leaves goes to the next.
declare -A SHARES=(
    [scenarios]=120 [training]=380
    [compile]=50 [headline]=120 [repeats]=20 [kernels]=150 [tune]=160
    [cpp]=130 [benchmark]=220 [tests]=70 [sanitizer]=40 [rivals]=40
)
RESTART=75 # As in tools/resuming.py.

usage() {
    cat <<'END'
usage: tools/qualify.sh [OPTION...] [first | second | third | STAGE...]
       tools/qualify.sh --gather FOLDER [--python 3.12]

Stages, most valuable first. With none named, all run, in 25 minutes. Any other choice takes at most 500 seconds.
  first   scenarios  what only hardware shows: streams, CUDA graphs, threads, running out of memory
          training   the steps of twelve jobs, beside PyTorch, Liger, torchao and torch.compile
  second  compile    the kernels of the next two stages, on every core
          headline   GEMM, attention, RMSNorm and RoPE at every shape, beside PyTorch and Liger
          repeats    attention many times over, comparing bits
          kernels    the kernels' tests
          tune       the training step's shapes, then flaggems tune
  third   cpp        builds the C++ layer, and runs its tests and the demo through it
          benchmark  the other ops, cost at ten times the length, and host time
          tests      the other tests that use the device
          sanitizer  compute-sanitizer's memcheck and racecheck
          rivals     a sample of shapes beside torch.compile and FlexAttention

  --out FOLDER     for the log, the summary, the table and results (default: build/qualify)
  --resume FOLDER  an earlier --out: its table, results and finished tests are taken over
  --seconds N      the time for this command
  --wheels FOLDER  wheels of packages that this Python lacks; unpacked to a temporary folder
  --commit ID      the commit to name in results, for a copy with no .git
  --gather FOLDER  only download the wheels, for x86-64 Linux and that --python

PYTHON names the interpreter (default: python3). With no accelerator, every stage gets a dry run in Triton's
interpreter on tiny shapes, and no timing is kept.
Exit status: 0 if no stage failed, 1 if one failed or ran out of time, 2 for a bad request.
END
}

refuse() {
    printf 'qualify.sh: %s\n' "$1" >&2
    exit 2
}

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
out=$root/build/qualify wheels='' commit='' resume='' seconds='' gather='' version=3.12 chosen=()
while (($#)); do
    case $1 in
        -h | --help) usage && exit ;;
        --out=* | --wheels=* | --commit=* | --resume=* | --seconds=* | --gather=* | --python=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
        first) chosen+=("${FIRST[@]}") && shift ;;
        second) chosen+=("${SECOND[@]}") && shift ;;
        third) chosen+=("${THIRD[@]}") && shift ;;
        --out | --wheels | --commit | --resume | --seconds | --gather | --python)
            [[ -n ${2:-} ]] || refuse "$1 needs a value"
            name=${1#--}
            printf -v "${name/python/version}" %s "$2"
            shift 2
            ;;
        *)
            [[ $1 != *' '* && " ${STAGES[*]} " == *" $1 "* ]] || refuse "'$1' is no option or stage; the stages are ${STAGES[*]}"
            chosen+=("$1")
            shift
            ;;
    esac
done
((${#chosen[@]})) || chosen=("${STAGES[@]}") seconds=${seconds:-1500}
[[ ${seconds:=500} =~ ^[1-9][0-9]{0,5}$ ]] || refuse "--seconds is '$seconds'; it must be a whole number above 0"
[[ -z $resume || -f $resume/summary.txt ]] || refuse "$resume is not the --out of an earlier run"

python=$(command -v -- "${PYTHON:-python3}") || refuse "there is no ${PYTHON:-python3}; set PYTHON"
[[ $python == /* ]] || python=$PWD/$python
[[ $out == /* ]] || out=$PWD/$out
[[ -z $resume || $resume == /* ]] || resume=$PWD/$resume
if [[ -n $gather ]]; then
    mapfile -t packages < <("$python" "$root/tools/missing_packages.py" gather)
    exec "$python" -m pip download --quiet --no-deps --only-binary=:all: --python-version "$version" \
        --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest "$gather" -- "${packages[@]}"
fi
scratch=$(mktemp -d) || exit
trap 'rm -rf -- "$scratch"' EXIT

export PYTHONPATH=$root/src:$scratch/site${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:$scratch/site/bin
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
PIP_INSTALL=(-m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --disable-pip-version-check)
if [[ -n $wheels ]]; then
    files=("$wheels"/*.whl)
    [[ -e ${files[0]} ]] || refuse "$wheels holds no .whl file"
    mapfile -d '' files < <("$python" "$root/tools/missing_packages.py" wheels "$wheels")
    ((!${#files[@]})) || "$python" "${PIP_INSTALL[@]}" --target "$scratch/site" -- "${files[@]}" ||
        refuse "pip could not unpack the wheels in $wheels"
fi
cd -- "$root" || exit

"$python" tools/missing_packages.py || exit 2
mkdir -p -- "$out/journals" || refuse "cannot make the folder $out"
if [[ -z $resume ]]; then
    # Only --resume leaves tests out. The table and the results stay.
    for stage in "${chosen[@]}"; do rm -f -- "$out/journals/$stage"[.-]*; done
elif [[ ! $resume -ef $out ]]; then
    cp -R --no-preserve=mode -- "$resume/." "$out" || refuse "cannot copy $resume to $out"
fi
# The table lands beside the other results, where the later stages read it.
export FLAGGEMS_CACHE_DIR=$out
backend=$("$python" -c 'from flag_gems.backends import active_backend; print(active_backend().name)') || exit 1
dry_run=false
[[ $backend == cpu-interpreter ]] && dry_run=true

# Runs a command in what is left of the stage's time. An interrupt lets pytest and the tuner sum up.
timed() {
    local left=$((deadline - SECONDS))
    ((left > 0)) || return 124
    # timeout stops a whole process group, and so makes one, which Ctrl-C does not reach by itself.
    timeout --signal=INT --kill-after=10 "$left" "$@" &
    trap 'kill -INT $!; wait; exit 130' INT TERM
    wait $!
}

# Runs a command again for as long as it asks for a new process, or crashes.
restarting() {
    local status tries
    for ((tries = 0; tries < 20; tries++)); do
        timed "$@"
        status=$?
        ((status == RESTART || status == 134 || status == 139)) || return "$status"
        echo "Starting a new process."
    done
    return 1
}

# run_pytest JOURNAL ARGUMENT...
run_pytest() {
    restarting "$python" -m pytest -q --tb=short -p no:cacheprovider -p tools.resuming \
        "--journal=$out/journals/$1.txt" "${@:2}"
}

run_tests() {
    local options=() cores
    cores=$(getconf _NPROCESSORS_ONLN)
    # Most of a test's time on a device goes to compiling.
    if ! $dry_run && "$python" -c 'import xdist' 2>/dev/null; then
        options+=(-n "$((cores < 15 ? cores : 15))" --maxschedchunk 2 --max-worker-restart 100)
    fi
    run_pytest "$stage" "${options[@]}" "$@"
}

# run_benchmark NAME ARGUMENT...
run_benchmark() {
    local options=(--benchmark-quiet)
    $dry_run || options+=("--results=$out/results")
    [[ -z $commit ]] || options+=("--commit=$commit")
    mkdir -p -- "$out/results"
    run_pytest "$stage-$1" "${options[@]}" "${@:2}"
}

stage_scenarios() {
    local status=0 slice=()
    $dry_run && slice=(-k 'test_tensors_past or test_a_handwritten_model')
    run_tests tests/replay tests/device "${slice[@]}" || status=$?
    run_pytest "$stage-large" -m slow tests/device/test_memory.py || status=$?
    return "$status"
}

stage_training() {
    run_benchmark step benchmark/test_training.py --capture=no \
        --job={small,decode,full,long,mixed,lora,checkpointed,packed,chat,experts,full_fp8,lora_fp8}
}

stage_compile() {
    timed "$python" -m benchmark.compile_ahead headline
}

stage_headline() {
    run_benchmark ops benchmark/test_ops.py --size full --compile no --op={mm,attention,rms_norm,rope}
}

stage_repeats() {
    timed "$python" -m benchmark.repeat_attention
}

stage_kernels() {
    local slice=()
    $dry_run && slice=(-k 'hopper and bfloat16 and with_gradients and not attention')
    run_tests tests/ops --ignore=tests/ops/test_machine_code.py "${slice[@]}"
}

stage_tune() {
    local status=0 slice=() left
    $dry_run && slice=(--op={bmm,rope,add})
    timed "$python" -m benchmark.tune_step "$(((deadline - SECONDS) / 4 + 1))" || status=$?
    # A class that kills the device is recorded, and the next process passes over it.
    while left=$((deadline - SECONDS - 15)) && ((left > 0)); do
        timed "$python" -c 'from flag_gems.cli.main import main; raise SystemExit(main())' \
            tune --budget "$left" --json "${slice[@]}" >"$out/tune.json" || status=$?
        grep -q '"device_died": true' "$out/tune.json" || break
    done
    return "$status"
}

stage_cpp() {
    local status=0 backend_name slice=()
    if ! "$python" -c 'from flag_gems.dispatch.cpp.extension import problem; raise SystemExit(problem())'; then
        command -v "${CXX:-c++}" >/dev/null || { echo "there is no C++ compiler" && return 77; }
        backend_name=$("$python" -m flag_gems.cli.cpp_backend "$backend") || return
        timed "$python" "${PIP_INSTALL[@]}" --target "$scratch/site" --no-build-isolation ./cpp \
            -C cmake.define.FLAGGEMS_BUILD_C_EXTENSIONS=ON -C "cmake.define.FLAGGEMS_BACKEND=$backend_name" || return
    fi
    $dry_run && slice=(-k 'light_ops or versions_change')
    export USE_C_EXTENSION=1
    $dry_run || timed "$python" examples/train_llama.py --dtype bfloat16 || status=$?
    run_tests tests/cpp/test_dispatch.py tests/ops/test_{gemm,norm,optim,pointwise,rope}.py "${slice[@]}" || status=$?
    return "$status"
}

stage_benchmark() {
    local status=0 slice=()
    $dry_run && slice=(--op mm)
    timed "$python" -m benchmark.compile_ahead benchmark || status=$?
    # The headline's journal leaves out the cases that it has timed.
    [[ -e $out/journals/benchmark-ops.txt ]] || cp -- "$out/journals/headline-ops.txt" "$out/journals/benchmark-ops.txt" 2>/dev/null
    run_benchmark ops benchmark/test_ops.py --size full --compile no || status=$?
    run_benchmark growth benchmark/test_growth.py --compile no "${slice[@]}" || status=$?
    run_benchmark host benchmark/test_ops.py --size tiny --compile no --clock host --op={mm,attention,rms_norm,add} || status=$?
    return "$status"
}

stage_sanitizer() {
    if $dry_run; then
        timed "$python" -m benchmark.launch_kernels full
        return
    fi
    command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on the PATH" && return 77; }
    local status=0 check
    # With torch's pool, a stray access would land in memory that the sanitizer counts as allocated.
    for check in memcheck:tiny racecheck:tiny memcheck:full; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 timed compute-sanitizer --tool "${check%:*}" --error-exitcode 1 \
            --launch-timeout 300 --report-api-errors no --print-limit 20 \
            "$python" -m benchmark.launch_kernels "${check#*:}" || status=$?
    done
    return "$status"
}

stage_rivals() {
    local slice=()
    $dry_run && slice=(--op fused_add_rms_norm)
    run_benchmark ops benchmark/test_ops.py --size quick --compile yes "${slice[@]}"
}

stage_tests() {
    local slice=()
    $dry_run && slice=(-k test_tuning_table)
    run_tests tests --ignore=tests/{ops,device,backends,install,cli,cpp,launch,tools,toolkit/audit} "${slice[@]}"
}

trap 'exit 130' INT TERM
$dry_run && ((seconds *= 4))
failed=0 shares=0 spent=0
for stage in "${chosen[@]}"; do ((shares += SHARES[$stage])); done
for stage in "${chosen[@]}"; do
    ((spent += SHARES[$stage]))
    start=$SECONDS deadline=$((seconds * spent / shares))
    { echo "==== $stage on $backend" && "stage_$stage"; } 2>&1 | tee -ia "$out/qualify.log"
    case ${PIPESTATUS[0]} in
        0) verdict=passed ;;
        77) verdict=skipped ;;
        124 | 137) verdict='ran out of time or was killed' failed=1 ;;
        *) verdict=failed failed=1 ;;
    esac
    $dry_run && verdict+=' (dry_run)'
    printf '%-10s %s in %d s on %s\n' "$stage" "$verdict" "$((SECONDS - start))" "$backend" >>"$out/summary.txt"
done
echo "==== $out/summary.txt"
tail -n "${#chosen[@]}" "$out/summary.txt"
exit "$failed"
