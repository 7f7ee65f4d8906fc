#!/usr/bin/env bash
# Everything that needs a device, from a plain checkout, with the Python that is there and no network.
# shellcheck disable=SC2329  # Stages are called by name.
set -uo pipefail

STAGES=(kernels tune benchmark training sanitizer rivals tests)
STAGE_SECONDS=480

usage() {
    cat <<'END'
usage: tools/qualify.sh [--out FOLDER] [--wheels FOLDER] [--commit ID] [STAGE...]

Stages, most valuable first (default: all). Each is stopped after 8 minutes.
  kernels    the kernels' tests
  tune       flaggems tune; running it again continues the table
  benchmark  every op at every shape, beside PyTorch and Liger, then host time
  training   a Llama-3.2-1B training step, and cost at ten times the length
  sanitizer  compute-sanitizer's memcheck and racecheck
  rivals     a sample of shapes beside torch.compile and FlexAttention
  tests      the other tests that use the device

  --out FOLDER     for the log, the summary, the table and results (default: build/qualify)
  --wheels FOLDER  wheels of packages that this Python lacks; unpacked to a temporary folder
  --commit ID      the commit to name in results, for a copy with no .git

PYTHON names the interpreter (default: python3). With no accelerator, every stage is rehearsed in Triton's
interpreter on tiny shapes, and no timing is kept.
Exit status: 0 if no stage failed, 1 if one failed or ran out of time, 2 for a bad request.
END
}

refuse() {
    printf 'qualify.sh: %s\n' "$1" >&2
    exit 2
}

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
out=$root/build/qualify wheels='' commit='' chosen=()
while (($#)); do
    case $1 in
        -h | --help) usage && exit ;;
        --out=* | --wheels=* | --commit=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
        --out | --wheels | --commit)
            [[ -n ${2:-} ]] || refuse "$1 needs a value"
            printf -v "${1#--}" %s "$2"
            shift 2
            ;;
        *)
            [[ $1 != *' '* && " ${STAGES[*]} " == *" $1 "* ]] || refuse "'$1' is no option or stage; the stages are ${STAGES[*]}"
            chosen+=("$1")
            shift
            ;;
    esac
done
((${#chosen[@]})) || chosen=("${STAGES[@]}")

python=$(command -v -- "${PYTHON:-python3}") || refuse "there is no ${PYTHON:-python3}; set PYTHON"
[[ $python == /* ]] || python=$PWD/$python
[[ $out == /* ]] || out=$PWD/$out
scratch=$(mktemp -d) || exit
trap 'rm -rf -- "$scratch"' EXIT

export PYTHONPATH=$root/src:$scratch/site${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
if [[ -n $wheels ]]; then
    files=("$wheels"/*.whl)
    [[ -e ${files[0]} ]] || refuse "$wheels holds no .whl file"
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --disable-pip-version-check \
        --target "$scratch/site" -- "${files[@]}" || refuse "pip could not unpack the wheels in $wheels"
fi
cd -- "$root" || exit

"$python" tools/missing_packages.py || exit 2
mkdir -p -- "$out" || refuse "cannot make the folder $out"
# The table lands beside the other results, where the later stages read it.
export FLAGGEMS_CACHE_DIR=$out
backend=$("$python" -c 'from flag_gems.backends import active_backend; print(active_backend().name)') || exit 1
rehearsal=false
[[ $backend == cpu-interpreter ]] && rehearsal=true

# Runs a command in what is left of the stage's time. An interrupt lets pytest and the tuner sum up.
timed() {
    local left=$((deadline - SECONDS))
    ((left > 0)) || return 124
    # timeout stops a whole process group, and so makes one, which Ctrl-C does not reach by itself.
    timeout --signal=INT --kill-after=20 "$left" "$@" &
    trap 'kill -INT $!; wait; exit 130' INT TERM
    wait $!
}

flaggems() {
    timed "$python" -c 'from flag_gems.cli.main import main; raise SystemExit(main())' "$@"
}

run_tests() {
    local options=(-q --tb=short -p no:cacheprovider) cores
    cores=$(getconf _NPROCESSORS_ONLN)
    # Most of a test's time on a device goes to compiling.
    if ! $rehearsal && "$python" -c 'import xdist' 2>/dev/null; then
        options+=(-n "$((cores < 12 ? cores : 12))")
    fi
    timed "$python" -m pytest "${options[@]}" "$@"
}

# run_benchmark NAME ARGUMENT...
run_benchmark() {
    local options=(-q --tb=short -p no:cacheprovider --benchmark-quiet)
    $rehearsal || options+=("--results=$out/results/$1-$(date -u +%Y%m%d-%H%M%S).json")
    [[ -z $commit ]] || options+=("--commit=$commit")
    timed "$python" -m pytest "${options[@]}" "${@:2}"
}

stage_kernels() {
    local slice=()
    $rehearsal && slice=(-k 'hopper and bfloat16 and with_gradients and not attention')
    run_tests tests/ops "${slice[@]}"
}

stage_tune() {
    flaggems tune --budget "$((STAGE_SECONDS - 60))"
}

stage_benchmark() {
    local status=0 slice=()
    $rehearsal && slice=(--op mm)
    run_benchmark ops benchmark/test_ops.py --size full --compile no || status=$?
    run_benchmark host benchmark/test_ops.py --size tiny --compile no --clock host "${slice[@]}" || status=$?
    return "$status"
}

stage_training() {
    run_benchmark training benchmark/test_training.py benchmark/test_growth.py --compile no
}

stage_sanitizer() {
    if $rehearsal; then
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
    $rehearsal && slice=(--op fused_add_rms_norm)
    run_benchmark rivals benchmark/test_ops.py --size quick --compile yes "${slice[@]}"
}

stage_tests() {
    local slice=()
    $rehearsal && slice=(-k test_tuning_table)
    run_tests tests --ignore=tests/{ops,backends,install,cli} "${slice[@]}"
}

trap 'exit 130' INT TERM
failed=0
for stage in "${chosen[@]}"; do
    start=$SECONDS deadline=$((SECONDS + STAGE_SECONDS))
    { echo "==== $stage on $backend" && "stage_$stage"; } 2>&1 | tee -ia "$out/qualify.log"
    case ${PIPESTATUS[0]} in
        0) verdict=passed ;;
        77) verdict=skipped ;;
        124 | 137) verdict='ran out of time or was killed' failed=1 ;;
        *) verdict=failed failed=1 ;;
    esac
    $rehearsal && verdict+=' (rehearsal)'
    printf '%-10s %s in %d s on %s\n' "$stage" "$verdict" "$((SECONDS - start))" "$backend" >>"$out/summary.txt"
done
echo "==== $out/summary.txt"
tail -n "${#chosen[@]}" "$out/summary.txt"
exit "$failed"
