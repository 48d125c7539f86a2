#!/usr/bin/env bash
# Runs the tests that use the GPU under compute-sanitizer, side by side, and prints a line for each.
#
# usage: sanitize_gpu.sh BUILD [TOOL...]      the tools are memcheck, initcheck, synccheck, racecheck
#
# PATIENCE is the seconds that a test may take. ONLY is a regular expression that chooses tests.
set -u
tests=$1/tests/c
tools=("${@:2}")
((${#tools[@]})) || tools=(memcheck initcheck synccheck racecheck)
export NEXTOK_REQUIRE_GPU=1 HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1
PYTHONPATH=$(realpath "$1")/python${PYTHONPATH:+:$PYTHONPATH}
PATH=$(realpath "$tests"):$PATH
export PYTHONPATH

parity="test_parity --backend cuda --jobs 1"
suite=(test_api "test_cuda --blocking" test_environment test_explain test_memory test_ops
    "test_golden $(dirname "$0")/c/golden.txt" "test_resources 20000"
    "$parity --rows 1000 --max-batch 17" "test_shards all cuda 0 8")

# The workers of pytest-xdist do not start under compute-sanitizer, so the files are dealt out here.
files=("$(dirname "$0")"/python/test_*.py)
hands=10
for ((hand = 0; hand < hands; hand++)); do
    command="${PYTHON:-python3} -m pytest -q -m gpu"
    for ((file = hand; file < ${#files[@]}; file += hands)); do
        command+=" ${files[file]}"
    done
    suite+=("$command")
done

# racecheck takes a core a second for a small row, and minutes for a large one. These runs end within
# three minutes. A vocabulary from 8,192 up is shared by a cluster.
small="--max-batch 2 --max-calls 3"
race_suite=(test_api test_explain test_ops "$parity $small --rows 4 --max-vocab 9000 --others 0")
for scenario in 0 2 3; do
    race_suite+=("test_shards random cuda $scenario 1")
done
for seed in 3 4 5 7 8; do
    race_suite+=("$parity $small --rows 60 --max-vocab 3000 --seed $seed")
done

# check TOOL COMMAND
check() {
    local log status=0 options=(--tool "$1" --error-exitcode 1 --print-limit 5)
    options+=(--target-processes application-only --show-backtrace device)
    [[ $1 == memcheck ]] && options+=(--report-api-errors no) # some tests provoke them
    [[ $1 == synccheck ]] && options+=(--num-cuda-barriers 1024)
    # initcheck has to see PyTorch's kernels too, since they write the inputs.
    [[ $1 == initcheck ]] || options+=(--kernel-name kernel_substring=nt_)
    # shellcheck disable=SC2086 # the command has arguments
    log=$(timeout -k 1 "${PATIENCE:-600}" compute-sanitizer "${options[@]}" $2 2>&1) || status=$?
    if ((status == 0)); then
        printf '%s: clean at %d s: %s\n' "$1" "$SECONDS" "$2"
    else
        printf '%s: FAILED with status %d: %s\n%s\n' "$1" "$status" "$2" "$(tail -n 60 <<<"$log")"
    fi
    return "$status"
}

failed=0
for tool in "${tools[@]}"; do
    commands=("${suite[@]}")
    [[ $tool == racecheck ]] && commands=("${race_suite[@]}")
    running=()
    for command in "${commands[@]}"; do
        [[ $command =~ ${ONLY:-.} ]] || continue
        check "$tool" "$command" &
        running+=($!)
    done
    for job in "${running[@]}"; do
        wait "$job" || failed=1
    done
done
exit "$failed"
