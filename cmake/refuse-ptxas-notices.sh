# Runs a compiler, and fails on ptxas's C75xx notices (serialised wgmma, ignored setmaxnreg).
# They cost much of a kernel's speed, but are not warnings, so no flag makes them errors.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in *"(C75"[0-9][0-9]")"*) exit 1 ;; esac
exit $status
