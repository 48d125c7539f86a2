#!/usr/bin/env bash
# Runs the C tests under compute-sanitizer, side by side, and prints a line for each.
#
# usage: sanitize_gpu.sh BUILD [TOOL...]      the tools are memcheck, initcheck, synccheck, racecheck
set -u
tests=$1/tests/c
tools=("${@:2}")
((${#tools[@]})) || tools=(memcheck initcheck synccheck racecheck)
parity="test_parity --backend cuda --jobs 1"
export NEXTOK_REQUIRE_GPU=1

suite=(test_api "test_cuda --blocking" test_explain "test_golden $(dirname "$0")/golden.txt" test_ops
    "$parity --rows 1000 --max-batch 17" "test_shards random cuda 0 8")

# racecheck takes seconds for a row. A vocabulary from 8,192 up is shared by a cluster.
small="--max-batch 2 --max-calls 3"
race_suite=("$parity $small --rows 4 --max-vocab 9000 --others 0"
    "$parity $small --rows 8 --max-vocab 9000 --others 100 --seed 2"
    "$parity $small --rows 30 --max-vocab 3000 --seed 3"
    "$parity --max-batch 2 --max-calls 4 --scenario 2 --max-vocab 34000"
    "test_shards random cuda 3 1" test_explain)

# check TOOL COMMAND
check() {
    local log status=0 options=(--tool "$1" --error-exitcode 1 --print-limit 5)
    [[ $1 == memcheck ]] && options+=(--report-api-errors no) # some tests provoke them
    [[ $1 == synccheck ]] && options+=(--num-cuda-barriers 1024)
    # shellcheck disable=SC2086 # the command has arguments
    log=$(timeout -k 1 "${PATIENCE:-600}" compute-sanitizer "${options[@]}" "$tests"/$2 2>&1) || status=$?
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
        check "$tool" "$command" &
        running+=($!)
    done
    for job in "${running[@]}"; do
        wait "$job" || failed=1
    done
done
exit "$failed"
