# Runs named stages side by side, and prints each one's output in one piece.
#
#   start NAME COMMAND...   begins a stage in the background
#   finish NAME             waits for it, prints its output and times, and exits if it failed
#   run NAME COMMAND...     both
#   finish_all              finishes every stage that is left
declare -A running=()
logs=$(mktemp -d)

# Each stage is a process group, so that one failure can end all that the others started.
set -m
end_stages() {
    local group
    for group in "${running[@]}"; do
        kill -- "-$group" 2>/dev/null || true
    done
    rm -rf "$logs"
}
trap end_stages EXIT

start() {
    local TIMEFORMAT='Took %0R s, and %0U + %0S s of CPU'
    printf '==== %s: started at %d s\n' "$1" "$SECONDS"
    (time "${@:2}") </dev/null >"$logs/$1" 2>&1 &
    running[$1]=$!
}

finish() {
    local status=0
    [[ -n ${running[$1]:-} ]] || return 0
    wait "${running[$1]}" || status=$?
    unset 'running[$1]'
    printf '\n==== %s\n' "$1"
    cat "$logs/$1"
    if ((status != 0)); then
        printf '\n==== %s: FAILED with status %d\n' "$1" "$status"
        exit "$status"
    fi
}

run() {
    start "$@"
    finish "$1"
}

finish_all() {
    local name
    for name in "${!running[@]}"; do
        finish "$name"
    done
}
